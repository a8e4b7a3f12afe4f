"""The benchmark of the voting rules against what one would otherwise do. See docs/results.md."""
