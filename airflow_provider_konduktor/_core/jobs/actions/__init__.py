"""Requests that read or change a JobSet once."""
