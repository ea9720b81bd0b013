"""Results as text, JSON and SVG, and the shells' completion scripts."""
