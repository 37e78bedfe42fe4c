"""A folder for `sys.path`, through which an env's workers can import the user's files."""
