"""Logging to Weights & Biases: dashboards, artifacts and a workspace."""
