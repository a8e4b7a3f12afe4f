"""What a member is, and how it is run. Nothing here knows of Lightning or of a society's folder."""
