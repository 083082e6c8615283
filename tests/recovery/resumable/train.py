"""Trains a small network with DistributedDataParallel, and resumes from its one checkpoint."""

import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

STEPS, SAVE_AT = 300, 100

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
truth = torch.randn(16, 1)
network = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
checkpoint = Path(os.environ["KONDUKTOR_CHECKPOINT_DIR"], f"step-{SAVE_AT}.pt")
first_step, first_loss = 0, None
if checkpoint.exists():
    saved = torch.load(checkpoint)
    network.load_state_dict(saved["network"])
    optimizer.load_state_dict(saved["optimizer"])
    first_step, first_loss = SAVE_AT, saved["first_loss"]
model = nn.parallel.DistributedDataParallel(network)
print(f"starts at step {first_step}")

for step in range(first_step, STEPS):
    if rank == 0 and step == SAVE_AT and not first_step:
        state = {
            "network": network.state_dict(),
            "optimizer": optimizer.state_dict(),
            "first_loss": first_loss,
        }
        torch.save(state, checkpoint.with_suffix(".tmp"))
        checkpoint.with_suffix(".tmp").rename(checkpoint)
    # The first attempt stays at this step, exchanging data, until the test has cut a node's power.
    if step == int(os.environ["HOLD_AT"]) and not first_step:
        print("holding")
        while True:
            dist.all_reduce(torch.zeros(1))
            time.sleep(0.1)
    inputs = torch.randn(64, 16, generator=torch.Generator().manual_seed(2 * step + rank))
    loss = nn.functional.mse_loss(model(inputs), inputs @ truth)
    first_loss = first_loss or loss.item()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

if rank == 0:
    outputs = Path(os.environ["KONDUKTOR_OUTPUT_DIR"])
    weights = {name: tensor.tolist() for name, tensor in network.state_dict().items()}
    (outputs / "weights.json").write_text(json.dumps(weights))
    (outputs / "result.json").write_text(json.dumps({"first_loss": first_loss, "loss": loss.item()}))
dist.barrier()
dist.destroy_process_group()
