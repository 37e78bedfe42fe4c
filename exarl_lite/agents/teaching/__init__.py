"""Starting from a controller, or from recorded episodes."""
