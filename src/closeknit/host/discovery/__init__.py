"""Reads the machine from sysfs, procfs and /dev. A missing file is ordinary input."""
