"""Views as a page."""
