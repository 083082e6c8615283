"""This package reads and validates task files and manifests, with no need for a cluster or Airflow."""
