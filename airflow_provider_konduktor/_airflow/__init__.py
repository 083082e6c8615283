"""The adapter to Airflow: the only package that may use Airflow's undocumented modules and behaviour."""
