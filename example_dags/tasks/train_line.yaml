name: line
workdir: line

resources:
  image_id: python:3.12-slim

envs:
  SAMPLES: "{{ params.samples }}"

run: python train.py
