"""Running stored members."""
