"""Implementations of the `Files` protocol: a folder, a tree in memory, an archive."""
