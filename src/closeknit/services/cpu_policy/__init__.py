"""The CPU policy as an NRI plugin."""
