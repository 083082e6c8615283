workdir: chat

file_mounts:
  /base: "{{ params.base_model }}"

resources:
  image_id: vllm/vllm-openai-cpu:v0.32.0    # it has PyTorch and Transformers

envs:
  WORD: "{{ params.word }}"

run: python train.py
