"""GPU decisions: what is offered, which card a container gets, and the node's labels."""
