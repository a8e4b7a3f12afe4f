"""The benchmark of the voting rules against what one would otherwise do. See docs/rules.md."""
