"""How models, checkpoints and saved outputs become members."""
