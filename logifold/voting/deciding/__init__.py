"""From calibrated probabilities to answers, by the user's metric, costs and mix of classes."""
