run: python train.py
num_nodes: 2
resources: {image_id: "python:3.12-slim", cpus: 1}
config:
  kubernetes:
    jobset_config:
      metadata:
        annotations: {kueue.x-k8s.io/maxRunDurationSeconds: 60}
      spec:
        failurePolicy: {maxRestarts: 4}
        replicatedJobs:
          - template:
              metadata:
                labels: {tier: 007}
    pod_config:
      metadata:
        labels: {version: 1.10}
        annotations: {karpenter.sh/do-not-disrupt: null, prometheus.io/scrape: true}
      spec:
        hostNetwork: yes
        terminationGracePeriodSeconds: 60
        securityContext: &user {runAsUser: 1000, runAsNonRoot: true}
        initContainers:
          - {name: fetch, image: "busybox:1.37", command: [sleep, 1]}
        containers:
          - env:
              - {name: PORT, value: 8080}
            securityContext:
              <<: *user
              allowPrivilegeEscalation: false
          - name: metrics
            image: busybox:1.37
            readinessProbe:
              httpGet: {port: 9090}
            livenessProbe:
              tcpSocket: {port: web}
        volumes:
          - name: keys
            secret: {secretName: keys, defaultMode: 0440}
