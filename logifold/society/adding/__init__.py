"""Adding what was trained elsewhere: modules, checkpoints, estimators and saved outputs."""
