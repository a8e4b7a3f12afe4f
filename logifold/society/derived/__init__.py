"""Members that cost no training: means of a run's weights, and views of its best network."""
