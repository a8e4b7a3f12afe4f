# A complete chart of the union, trained on a third of its rows.
base: union.yaml
charts:
  generalist: {training: {rows: 39999}}
profiles:
  paper:
    charts:
      generalist: {keep: 1}
  cpu: &cpu
    charts:
      generalist: {network: {widths: [32, 64], pools: [2, 2]}}
  long: *cpu
