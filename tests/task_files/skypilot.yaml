resources:
  infra: aws/us-east-2
  use_spot: true
  disk_size: 512
  ephemeral_storage: 100+
  memory: 4x
  image_id: docker:python:3.12-slim
  ports: [6006, 8000-8002]
  priority_class: system-cluster-critical
  any_of:
    - {accelerators: A100-80GB:2, region: a}
    - {accelerators: l40s:2, region: b}
  autostop: 30d
  job_recovery:
    max_restarts_on_errors: 3
    recover_on_exit_codes: [250, 33]
volumes:
  /data: datasets
  /models/: {name: datasets, sub_path: models}
  /scratch:
    size: 20
    config: {storage_class_name: fast}
config:
  kubernetes:
    remote_identity: default
    kueue: {local_queue_name: research}
    custom_metadata:
      annotations: {example.com/owner: Équipe vision}
run: python train.py
