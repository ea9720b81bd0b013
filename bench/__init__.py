"""Benchmarks, each held against its targets. Run `python -m bench --help`."""
