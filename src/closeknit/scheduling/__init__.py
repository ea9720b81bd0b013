"""Which nodes will take a pod: the models of `admission` and `placement`, over a whole cluster."""
