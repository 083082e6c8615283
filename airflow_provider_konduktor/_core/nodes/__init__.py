"""Maintain GPU nodes: count their GPUs, label them, and taint the faulty ones."""
