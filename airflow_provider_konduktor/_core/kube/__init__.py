"""An async Kubernetes client, with credentials, informers and log streams. It does not import Airflow."""
