"""The static CPU manager."""
