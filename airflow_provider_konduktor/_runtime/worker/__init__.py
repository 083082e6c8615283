"""What one try of a task does on an Airflow worker."""
