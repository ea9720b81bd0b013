"""One-shot jobs that wire adapters to decisions."""
