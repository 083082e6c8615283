name: all-reduce
num_nodes: {{ params.nodes }}
workdir: all_reduce

resources:
  image_id: pytorch/pytorch:2.9.1-cuda12.8-cudnn9-runtime
  accelerators: H100:8
  cpus: 32+
  memory: 256+
  job_config:
    stall_seconds: 600          # a collective that hangs prints nothing

# With no InfiniBand or EFA in the pod, NCCL falls back to TCP. docs/guides/scheduling.md shows how to ask for them.
envs:
  NCCL_DEBUG: WARN

# torchrun starts one process for each GPU, on every node.
run: torchrun measure.py
