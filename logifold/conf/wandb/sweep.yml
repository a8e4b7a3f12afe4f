# A W&B sweep over `logifold run`: `wandb sweep conf/wandb/sweep.yml`, then the agent command that it prints.
name: logifold-quickstart
project: logifold
method: bayes
run_cap: 20
# Measured on validation rows that may choose. Never sweep on a test/ key.
metric: {name: society/accuracy, goal: maximize}
parameters:
  recipe.lr: {distribution: log_uniform_values, min: 0.001, max: 0.03}
  epochs: {values: [3, 6, 12]}
  data.shift: {values: [0, 1]}
# The shell gives each trial a society of its own, named by its run.
command:
  - sh
  - -c
  - 'exec logifold run quickstart logger=wandb wandb.mode=online "out=runs/sweep/$WANDB_RUN_ID" "$@"'
  - sh
  - ${args_no_hyphens}
