name: evaluate
workdir: points

file_mounts:
  /data/test.csv: $DATA/test.csv
  /model: $MODEL

resources:
  image_id: python:3.12-slim

envs:
  DATA:
  MODEL:

run: python evaluate.py
