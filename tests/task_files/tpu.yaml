run: python train.py
resources:
  image_id: python:3.12-slim
  accelerators: tpu-v6e-4
