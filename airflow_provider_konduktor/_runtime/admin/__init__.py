"""This package does the work of the operators and commands that maintain a cluster and follow no job."""
