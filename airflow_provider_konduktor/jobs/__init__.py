"""A JobSet's life: submit it, follow it, say how it ended, stop it. Async, and free of Airflow."""
