name: points
workdir: points

file_mounts:
  /data: $DATA

resources:
  image_id: python:3.12-slim
  job_config:
    checkpoint_seconds: 2    # for a real model, use several minutes

envs:
  DATA:
  EPOCHS: "{{ params.epochs }}"
  PAUSE: "{{ params.pause }}"

run: python train.py
