"""What one ordinary training run gains from means and views, beside the plain alternatives."""
