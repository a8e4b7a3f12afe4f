"""The paper's experiments: running them, and the table of their results."""
