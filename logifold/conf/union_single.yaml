# Section 5.3.1 of the paper: one chart on all 120,000 training images of the union.
base: bases/union.yaml
charts:
  single: {keep: 1}
profiles:
  paper:
    data: {max_val: 10000}
  cpu: &cpu
    data: {max_val: 10000}
    charts:
      single: {network: {widths: [16, 48], pools: [2, 2], components: 8}, epochs: 1}
  long: *cpu
