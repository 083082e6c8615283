# Optional. Together with probes.yaml, this role lets Airflow label and taint nodes.
# Kubernetes cannot limit the patch permission to one label or taint.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: airflow-konduktor-nodes
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, patch]
  - apiGroups: [node.k8s.io]
    resources: [runtimeclasses]
    resourceNames: [nvidia]
    verbs: [get]
