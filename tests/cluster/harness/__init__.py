"""Drives the lab (see lab/README.md) from tests."""
