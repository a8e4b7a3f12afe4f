"""Calling and copying a user's module, whatever its batches look like."""
