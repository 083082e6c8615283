# Optional. This role lets Airflow run the short Jobs that inspect nodes.
# Bind it in the namespace where they run.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: airflow-konduktor-probes
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, list, watch, delete]
  - apiGroups: [""]
    resources: [pods, events]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
