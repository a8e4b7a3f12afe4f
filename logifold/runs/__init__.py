"""A config's charts and steps, as a library."""
