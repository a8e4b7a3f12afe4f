"""The file formats of saved outputs."""
