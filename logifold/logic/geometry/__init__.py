"""Convex cells and systems of inequalities."""
