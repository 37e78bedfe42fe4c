"""Long measurements. Each rewrites its own table in the docs."""
