"""Finds the winning NUMA mask without listing masks. Here a mask is a plain integer."""
