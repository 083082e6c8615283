"""This package does the work of one try of a task on an Airflow worker."""
