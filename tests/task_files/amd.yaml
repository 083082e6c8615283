run: python train.py
resources:
  image_id: python:3.12-slim
  accelerators: {mi300x: 8}
