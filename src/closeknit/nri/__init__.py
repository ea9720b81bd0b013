"""The container runtime's NRI socket."""
