"""`tune`: a search over settings."""
