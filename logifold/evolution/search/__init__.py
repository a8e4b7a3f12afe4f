"""The loop that chooses operations by itself."""
