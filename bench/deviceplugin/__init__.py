"""Measures any kubelet device plugin from outside. It shares no code with closeknit."""
