"""The commands that make a society ready to serve, and keep it so."""
