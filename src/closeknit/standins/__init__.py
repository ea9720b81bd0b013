"""Stand-ins for a node's other programs. They speak the real protocols over real sockets."""
