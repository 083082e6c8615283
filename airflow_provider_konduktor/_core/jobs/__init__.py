"""Create, follow, diagnose and stop a JobSet."""
