"""Classify scikit-learn's 1,797 handwritten digits with DistributedDataParallel."""

import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split(images.astype("float32") / 16, labels, stratify=labels, random_state=0)
    train_images, test_images, train_labels, test_labels = map(torch.from_numpy, parts)

    data = TensorDataset(train_images, train_labels)
    sampler = DistributedSampler(data)
    batches = DataLoader(data, batch_size=32, sampler=sampler)
    print(f"Process {dist.get_rank()} of {dist.get_world_size()} has {len(sampler)} of {len(data)} images.")

    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    for epoch in range(1, int(os.environ["EPOCHS"]) + 1):
        sampler.set_epoch(epoch)
        total = torch.zeros(())
        for batch, targets in batches:
            loss = nn.functional.cross_entropy(model(batch), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach()
        dist.all_reduce(total)
        if dist.get_rank() == 0:
            print(f"Epoch {epoch}: loss {total / len(batches) / dist.get_world_size():.4f}")

    if dist.get_rank() == 0:
        accuracy = (network(test_images).argmax(1) == test_labels).float().mean().item()
        result = {"accuracy": accuracy, "processes": dist.get_world_size()}
        Path(os.environ["KONDUKTOR_OUTPUT_DIR"], "result.json").write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
