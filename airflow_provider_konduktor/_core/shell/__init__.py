"""This package parses users' shell scripts, to quote template values and to detect commands that fail."""
