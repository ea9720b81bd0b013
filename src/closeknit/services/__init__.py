"""Long-running loops that wire adapters to decisions."""
