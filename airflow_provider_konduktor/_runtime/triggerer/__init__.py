"""This package does the work of our triggers in Airflow's triggerer."""
