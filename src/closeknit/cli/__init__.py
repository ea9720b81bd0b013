"""One file for each command: options in, a query or service called, the result printed."""
