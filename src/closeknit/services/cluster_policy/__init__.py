"""The CPU policy's configuration, taken from TopologyAwarePolicy objects."""
