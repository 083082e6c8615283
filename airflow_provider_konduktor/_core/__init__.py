"""The engine. It reads specs, builds Kubernetes objects and follows them, and knows nothing of Airflow."""
