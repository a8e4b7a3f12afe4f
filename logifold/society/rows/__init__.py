"""Which rows a loader gives, and whether they are the society's held-out ones."""
