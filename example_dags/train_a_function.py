"""Run Python functions in the cluster: one under torchrun on two nodes, and one on a plain Python image."""

from airflow.sdk import DAG, task

with DAG("train_a_function", params={"steps": 200}):

    @task.konduktor(spec={"resources": {"image_id": "python:3.12-slim"}})
    def measure(count: int) -> list[list[float]]:
        import random  # Only the function goes to the pod, so it imports what it needs.

        return [[x, 3 * x + 1 + random.gauss(0, 0.01)] for x in (random.uniform(-1, 1) for _ in range(count))]

    @task.konduktor(
        spec={"num_nodes": 2, "resources": {"image_id": "pytorch/pytorch:2.9.1-cuda12.8-cudnn9-runtime"}},
        torchrun=True,
    )
    def fit(points: list[list[float]], params: dict) -> dict:
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        x, y = torch.tensor(points[dist.get_rank() :: dist.get_world_size()]).T
        line = torch.zeros(2, requires_grad=True)
        for _ in range(params["steps"]):
            [slope] = torch.autograd.grad(((line[0] * x + line[1] - y) ** 2).mean(), line)
            dist.all_reduce(slope)
            line.data -= 0.1 * slope / dist.get_world_size()
        processes = dist.get_world_size()
        dist.destroy_process_group()
        return {"slope": line[0], "intercept": line[1], "processes": processes}

    fit(measure(200))
