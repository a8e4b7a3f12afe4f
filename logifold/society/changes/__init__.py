"""Changes of a society's validation rows and classes."""
