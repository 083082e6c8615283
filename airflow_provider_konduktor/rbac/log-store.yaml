# Optional. This role lets Airflow query a log store through the API server's proxy.
# Bind it in the store's namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: airflow-konduktor-log-store
rules:
  - apiGroups: [""]
    resources: [services/proxy]
    # Each name is a Service and its port, as written in the connection's log_store_url.
    resourceNames: ["vls-victoria-logs-single-server:9428", "loki:3100"]
    verbs: [get]
