"""The commands that give answers."""
