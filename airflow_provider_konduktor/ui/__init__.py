"""This package serves the Konduktor pages of Airflow's UI, which only read from the cluster."""
