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
  # Each of the remaining rules is needed only for one feature.
  # Without this rule, a drain may evict all of a server's pods at once.
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [create, get, list, patch, delete]
  - apiGroups: [gateway.networking.k8s.io]
    resources: [httproutes]
    verbs: [create, get, patch, delete]
  - apiGroups: [gateway.networking.k8s.io]
    resources: [gateways]
    verbs: [get]
  - apiGroups: [keda.sh]
    resources: [scaledobjects]
    verbs: [create, get, patch, delete]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create, get, patch, delete]
  - apiGroups: [networking.k8s.io]
    resources: [ingresses]
    verbs: [create, get, patch, delete]
