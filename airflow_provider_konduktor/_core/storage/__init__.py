"""This package packs a task's local files, and moves files to and from buckets."""
