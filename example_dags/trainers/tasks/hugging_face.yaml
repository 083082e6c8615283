name: sentiment
workdir: hugging_face
num_nodes: 2

resources:
  image_id: pytorch/pytorch:2.9.1-cuda12.8-cudnn9-runtime
  job_config:
    max_restarts: 1

{% set previous = var.value.get("sentiment_checkpoint", "") %}
{% if previous %}
file_mounts:
  /model: "{{ previous }}/model"
envs:
  MODEL: /model
{% else %}
envs:
  MODEL: sentence-transformers/all-MiniLM-L6-v2
{% endif %}

setup: pip install --quiet transformers==5.17.0 accelerate==1.13.0 tensorboard==2.20.0
run: torchrun train.py
