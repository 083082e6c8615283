# Optional. Together with jobs.yaml, this role lets Airflow serve models.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: airflow-konduktor-serving
rules:
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [create, get, list, watch, patch, delete]
  - apiGroups: [apps]
    resources: [replicasets]
    verbs: [list]
  - apiGroups: [""]
    resources: [services]
    verbs: [watch]
  - apiGroups: [autoscaling]
    resources: [horizontalpodautoscalers]
    verbs: [create, get, patch, delete]
  - apiGroups: [autoscaling.aibrix.ai]
    resources: [podautoscalers]
    verbs: [create, get, patch, delete]
