apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: theirs
spec:
  successPolicy: {operator: All, targetReplicatedJobs: [driver]}
  replicatedJobs:
{% for name in ("driver", "workers") %}
    - name: {{ name }}
      template:
        spec:
          template:
            spec:
              terminationGracePeriodSeconds: 1
              containers:
                - name: main
                  image: busybox:1.37
                  command: [sh, -c, {{ dag_run.conf.run | shell_code }}]
{% endfor %}
