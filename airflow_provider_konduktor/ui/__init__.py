"""The Konduktor pages of Airflow's UI. They only read."""
