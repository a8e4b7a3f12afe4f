"""What `logifold evolve` buys beside two controls, and learning a new class. See docs/results.md."""
