"""The API server: credentials, requests, shared watches and log streams. Async, and free of Airflow."""
