"""Who runs where, and what they send each other."""
