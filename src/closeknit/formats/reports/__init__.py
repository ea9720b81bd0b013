"""What a running agent tells the cluster and `closeknit status`."""
