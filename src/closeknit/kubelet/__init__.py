"""The kubelet's sockets and files."""
