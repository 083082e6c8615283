"""Look after GPU nodes: count them, label them, and take bad ones out of use."""
