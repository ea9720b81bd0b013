"""Which CPUs and memory each container gets, and why."""
