"""The node daemon: the GPU plugin, the labeler and the CPU policy, deciding together."""
