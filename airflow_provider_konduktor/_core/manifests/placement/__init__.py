"""Choose the nodes that have a task's accelerators, from whatever is known of the cluster."""
