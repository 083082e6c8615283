# As `kubectl get` prints one, with host names that hold its old name.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: a-rather-long-name-for-a-jobset
  uid: 5f2c1a9b-0000-0000-0000-000000000000
  resourceVersion: "7"
  creationTimestamp: 2026-01-01T00:00:00Z
  labels:
    airflow-provider-konduktor/detached: "true"
    maxRunDurationSeconds: 600
spec:
  ttlSecondsAfterFinished: 0
  network: {subdomain: shared}
  coordinator: {replicatedJob: parameter-server}
  successPolicy: {operator: Any, targetReplicatedJobs: [parameter-server]}
  failurePolicy:
    maxRestarts: 2
    rules:
      - {name: fatal, action: FailJobSet, targetReplicatedJobs: [parameter-server]}
  replicatedJobs:
    - name: parameter-server
      template:
        metadata: {creationTimestamp: null}
        spec:
          parallelism: 1
          completions: 1
          ttlSecondsAfterFinished: 5
          template: &pods
            spec:
              restartPolicy: Never
              containers:
                - name: main
                  image: busybox:1.37
                  command: [sh, -c, "echo $(SERVER) $$ train.sh"]
                  env:
                    - {name: SERVER, value: "a-rather-long-name-for-a-jobset-parameter-server-0-0.shared:80"}
                    - {name: EPOCHS, value: 1}
    - name: workers
      replicas: 2
      template:
        spec: {parallelism: 2, completions: 2, template: *pods}
status: {restarts: 1}
