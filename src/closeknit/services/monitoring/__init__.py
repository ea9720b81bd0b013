"""A daemon's log, metrics and probes."""
