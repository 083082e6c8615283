# For Airflow's API server, to show jobs and servers in the UI. Bind it in each namespace where they run.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: airflow-konduktor-ui
rules:
  - apiGroups: [jobset.x-k8s.io]
    resources: [jobsets]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods, events]
    verbs: [list, watch]
  - apiGroups: [kueue.x-k8s.io]
    resources: [workloads]
    verbs: [list, watch]
  - apiGroups: [apps]
    resources: [deployments, replicasets]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list]
  # Leave this out for pages with no logs. A job's Secrets are read so that their values can be hidden.
  - apiGroups: [""]
    resources: [pods/log, secrets]
    verbs: [get]
