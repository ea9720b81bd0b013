"""Publishes what the scheduler needs to know of this node."""
