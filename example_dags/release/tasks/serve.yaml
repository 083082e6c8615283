name: chat

file_mounts:
  /model: $MODEL

resources:
  image_id: vllm/vllm-openai-cpu:v0.32.0

envs:
  MODEL:

serving:
  ports: 8000
  route:
    gateway: "{{ params.gateway }}"
    hostnames: ["{{ params.hostname }}"]

run: >
  vllm serve /model --served-model-name chat --port 8000
  --dtype float32 --max-model-len 256 --enforce-eager --kv-cache-memory-bytes 100000000
