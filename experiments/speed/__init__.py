"""Benchmarks of speed and memory. docs/results.md gives their results."""
