"""`export`: a policy in a format that runs without this package."""
