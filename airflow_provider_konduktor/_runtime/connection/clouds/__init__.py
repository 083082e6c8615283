"""AWS and Google Cloud, through Airflow's own providers. Each is imported only when it is used."""
