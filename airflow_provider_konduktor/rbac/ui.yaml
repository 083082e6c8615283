# This role lets Airflow's API server show jobs and servers in the UI.
# Bind it in each namespace where they run.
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
  # Remove this rule to show pages without logs. A job's Secrets are read to mask their values in its log.
  - apiGroups: [""]
    resources: [pods/log, secrets]
    verbs: [get]
  # Without this rule, a server that has a route is shown with the address of its Service.
  - apiGroups: [gateway.networking.k8s.io]
    resources: [httproutes, gateways]
    verbs: [get]
