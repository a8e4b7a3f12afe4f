"""Training a child and storing it."""
