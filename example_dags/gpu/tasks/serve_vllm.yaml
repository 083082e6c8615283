name: chat

resources:
  image_id: vllm/vllm-openai:v0.11.0
  accelerators: H100:1
  cpus: 8+
  memory: 64+

envs:
  MODEL:

serving:
  min_replicas: 1
  ports: 8000
  smoke:                        # a pod gets no traffic until it has completed a prompt
    path: /v1/completions
    body: {model: chat, prompt: Hello, max_tokens: 4}
    expect: choices

run: vllm serve "$MODEL" --served-model-name chat --port 8000
