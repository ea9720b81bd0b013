"""Properties of the parsers that closeknit has of its own, for atheris and for the quick tests."""
