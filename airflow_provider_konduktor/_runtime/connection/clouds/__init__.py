"""Reach AWS and Google Cloud through Airflow's own providers, which are imported only when used."""
