"""Tensors in, tensors out: targets, fuzzy domains, the target tree, rules, baselines and guarantees."""
