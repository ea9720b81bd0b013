"""The Kubernetes API: watches, events, and what we write on our node."""
