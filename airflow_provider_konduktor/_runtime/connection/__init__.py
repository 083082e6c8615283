"""Turn Airflow's connections and variables into settings, sessions and secret values."""
