"""Time an all-reduce of 1 GiB, and check its sum."""

import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

ROUNDS = 20
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device)
size = dist.get_world_size()

data = torch.ones(2**28, device=device)
dist.all_reduce(data)  # The first all-reduce also opens the connections, so it is not timed.
assert bool((data == size).all()), "The sum is wrong."

data.zero_()
torch.cuda.synchronize()
began = time.perf_counter()
for _ in range(ROUNDS):
    dist.all_reduce(data)
torch.cuda.synchronize()
seconds = (time.perf_counter() - began) / ROUNDS

if dist.get_rank() == 0:
    # Bus bandwidth is the rate on each link, so it can be compared between jobs of different sizes.
    bandwidth = data.nbytes / seconds * 2 * (size - 1) / size / 1e9
    print(f"GPUs: {size}. Bus bandwidth: {bandwidth:.1f} GB/s.")
    result = {"gpus": size, "bus_gigabytes_per_second": bandwidth}
    Path(os.environ["KONDUKTOR_OUTPUT_DIR"], "result.json").write_text(json.dumps(result))
dist.destroy_process_group()
