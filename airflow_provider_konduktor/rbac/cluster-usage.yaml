# Optional. This role lets Airflow count the free GPUs.
# It exposes the spec of every pod in the cluster, including any plain-text values.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: airflow-konduktor-usage
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
