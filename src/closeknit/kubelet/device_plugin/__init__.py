"""The device plugin layer: given whole snapshots of devices, it does the rest."""
