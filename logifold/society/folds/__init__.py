"""The training set, answered out of fold, as a society's validation set."""
