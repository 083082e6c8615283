name: line
workdir: line

file_mounts:
  /model: $MODEL

resources:
  image_id: python:3.12-slim

envs:
  MODEL:

serving:
  min_replicas: 2
  ports: 8000
  probe: /health
  smoke:                        # a pod gets no traffic until it has answered this request correctly
    path: /predict?x=-1&y=1
    expect: '"above": true'

run: python serve.py
