"""Clients of the programs that report on Intel GPUs. Import one only when it is configured."""
