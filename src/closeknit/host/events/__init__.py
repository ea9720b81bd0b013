"""News of changes on the node."""
