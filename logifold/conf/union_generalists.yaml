# Section 5.3.3 of the paper: four complete charts of different structure, each on its own third of the rows.
base: bases/generalist.yaml
charts:
  generalist-2: &third {training: {rows: 39999}}
  generalist-3: *third
  generalist-4: *third
profiles:
  paper:
    charts:
      generalist-2: {network: {name: resnet_v2, depth: 20}, keep: 1}
      generalist-3: {network: {name: resnet_v1, depth: 56}, keep: 1}
      generalist-4: {network: {name: resnet_v2, depth: 56}, keep: 1}
  cpu: &cpu
    charts:
      generalist-2: {network: {widths: [32, 96], pools: [2, 2], components: 12}, epochs: 2}
      generalist-3: {network: {widths: [32, 64], depths: [2, 3], pools: [2, 2], components: 12}, epochs: 2}
      generalist-4: {network: {widths: [48, 96], pools: [2, 2], components: 12}, epochs: 2}
  long: *cpu
