"""Built-in machines, generated as the kernel would show them."""
