"""Train with FSDP, and save each rank's shard with torch.distributed.checkpoint, also after SIGTERM."""

import json
import os
import shutil
import signal
import threading
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.utils.tensorboard import SummaryWriter

FOLDER = Path(os.environ["KONDUKTOR_CHECKPOINT_DIR"])
STEPS, SAVE_EVERY = 60, 10

got_sigterm = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: got_sigterm.set())
device = "cuda" if torch.cuda.is_available() else "cpu"
mesh = dist.init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
rank = dist.get_rank()
torch.manual_seed(0)
model = fully_shard(nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 2)), mesh=mesh)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
writer = SummaryWriter(FOLDER / "tensorboard")


def state() -> dict:
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def saved_steps() -> list[int]:
    """Return the steps that are complete. Rank 0 writes .metadata once every rank has written its shard."""
    return sorted(int(path.parent.name.removeprefix("step-")) for path in FOLDER.glob("step-*/.metadata"))


first_step = max(saved_steps(), default=0)
if first_step:
    dcp.load(loaded := state(), checkpoint_id=FOLDER / f"step-{first_step}")
    set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
print(f"Starting at step {first_step}.")

for step in range(first_step + 1, STEPS + 1):
    inputs = torch.randn(32, 16, generator=torch.Generator().manual_seed(step * 1000 + rank)).to(device)
    loss = nn.functional.mse_loss(model(inputs), inputs[:, :2])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    writer.add_scalar("loss", loss.item(), step)
    # The signal may reach the ranks on either side of a step, so they must agree on when to save.
    dist.all_reduce(must_stop := torch.tensor(float(got_sigterm.is_set()), device=device))
    if must_stop or step % SAVE_EVERY == 0:
        dcp.save(state(), checkpoint_id=FOLDER / f"step-{step}")
        for old in saved_steps()[:-2] if rank == 0 else ():
            shutil.rmtree(FOLDER / f"step-{old}")
    if must_stop:
        break
else:
    if rank == 0:
        result = {"step": step, "loss": loss.item()}
        Path(os.environ["KONDUKTOR_OUTPUT_DIR"], "result.json").write_text(json.dumps(result))
writer.close()
dist.destroy_process_group()
