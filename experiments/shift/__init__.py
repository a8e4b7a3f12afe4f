"""The shift alarm, accuracy without labels and the score for strangers, on trained societies."""
