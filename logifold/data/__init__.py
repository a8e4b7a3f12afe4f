"""Image data sets in memory. Nothing is imported here, so that the settings load without torch."""
