"""This package implements `airflow konduktor`.

Airflow imports `definition` for every one of its commands, and the other modules only for ours.
"""
