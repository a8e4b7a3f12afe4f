"""Members, committees, lineage, the folder on disk, and pools."""
