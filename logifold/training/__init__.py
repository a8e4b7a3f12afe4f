"""The Lightning parts: Chart, Harvest, LogifoldModule, exact gathering and W&B."""
