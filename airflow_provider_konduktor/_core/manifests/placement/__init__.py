"""This package chooses the nodes that have a task's accelerators, from what is known of the cluster."""
