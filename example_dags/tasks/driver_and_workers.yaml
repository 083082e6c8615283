apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: pi
spec:
  # The job is done when the driver is, and fails at once if the driver does.
  successPolicy: {operator: All, targetReplicatedJobs: [driver]}
  failurePolicy:
    maxRestarts: 2
    rules:
      - {name: driverFailed, action: FailJobSet, targetReplicatedJobs: [driver]}
  replicatedJobs:
    - name: driver
      template:
        spec:
          backoffLimit: 0
          template:
            spec:
              restartPolicy: Never
              containers:
                - name: driver
                  image: python:3.12-slim
                  command: [python, -uc]
                  args:
                    - |
                      import os, socket
                      server = socket.create_server(("", 7000))
                      parts = [float(server.accept()[0].makefile().read()) for _ in range(int(os.environ["WORKERS"]))]
                      print(f"pi is about {sum(parts):.6f}")
    - name: workers
      dependsOn:
        - {name: driver, status: Ready}
      template:
        spec:
          parallelism: {{ params.workers }}
          completions: {{ params.workers }}
          backoffLimit: 0
          template:
            spec:
              restartPolicy: Never
              containers:
                - name: worker
                  image: python:3.12-slim
                  env:
                    # Each run's JobSet gets a unique name, which the operator substitutes for "pi" here.
                    - {name: DRIVER, value: pi-driver-0-0.pi}
                  command: [python, -uc]
                  args:
                    - |
                      import os, socket, time
                      index, workers, steps = int(os.environ["JOB_COMPLETION_INDEX"]), int(os.environ["WORKERS"]), 100_000
                      part = sum(4 / (1 + ((step + 0.5) / steps) ** 2) for step in range(index, steps, workers)) / steps
                      print(f"worker {index} has {part:.6f}")
                      while True:
                          try:
                              socket.create_connection((os.environ["DRIVER"], 7000), 5).sendall(str(part).encode())
                              break
                          except OSError:
                              time.sleep(1)
