"""Judges the facts of a node: what is wrong, why, and the cure."""
