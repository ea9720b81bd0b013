"""Files that are made on the node for containers and their runtime."""
