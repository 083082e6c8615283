name: lightning
workdir: lightning
num_nodes: 2

resources:
  image_id: pytorch/pytorch:2.9.1-cuda12.8-cudnn9-runtime
  job_config:
    max_restarts: 1

setup: pip install --quiet lightning==2.6.6 tensorboard==2.20.0
run: python train.py
