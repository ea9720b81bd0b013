"""The kubelet's configuration, flags and state."""
