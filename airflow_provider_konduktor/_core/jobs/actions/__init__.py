"""Read, create, suspend and delete a JobSet and the objects that it owns."""
