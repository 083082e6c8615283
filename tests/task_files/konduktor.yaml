# What Konduktor's schema takes, and its launcher then crashes on or ignores.
name: Fine_Tune.v2
num_nodes: 2
setup: pip install peft
run: torchrun tune.py
envs:
  VERSION: 1.10
resources:
  cpus: 4+
  memory: 8.5
  image_id: example.com:5000/team/tune@sha256:0123456789012345678901234567890123456789012345678901234567890123
  accelerators: [H100:8, H200:8]
  labels:
    kueue.x-k8s.io/queue-name: user-queue
    max-run-duration-seconds: 3200
  job_config:
    max_restarts: 2
experimental:
  config_overrides:
    kubernetes:
      provision_timeout: 600
      pod_config:
        spec:
          containers:
            - name: konduktor-container
              volumeMounts:
                - {name: larger, mountPath: /dev/shm}
          volumes:
            - name: larger
              emptyDir: {medium: Memory, sizeLimit: 64Gi}
