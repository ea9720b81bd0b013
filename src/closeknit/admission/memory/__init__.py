"""The Static memory manager."""
