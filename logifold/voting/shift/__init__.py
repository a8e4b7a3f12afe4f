"""Noticing, without labels, that the rows voted on are not like the validation rows."""
