"""Options and flags that commands share, and Go's syntax for them."""
