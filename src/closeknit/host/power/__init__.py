"""Frequency, idle states and Speed Select: what a machine offers, and the writer that sets it."""
