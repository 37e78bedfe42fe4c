"""Settings: their definition, their defaults, and the files that hold them."""
