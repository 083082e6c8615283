"""A checked spec, from which the objects of a job or a server can be built."""
