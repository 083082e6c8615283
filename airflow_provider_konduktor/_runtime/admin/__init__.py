"""The work of the operators and commands that look after a cluster, and that follow no job."""
