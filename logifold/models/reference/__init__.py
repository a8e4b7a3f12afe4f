"""The networks that come with logifold."""
