"""Move a job off a lost or a bad node, by replacing its JobSet."""
