"""Read users' shell scripts, to quote the values of templates and to notice commands that fail."""
