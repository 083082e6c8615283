"""What our triggers do in Airflow's triggerer."""
