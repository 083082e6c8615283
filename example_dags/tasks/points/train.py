"""Train a logistic regression, with a checkpoint every few epochs."""

import csv
import json
import math
import os
import time
from pathlib import Path

checkpoint = Path(os.environ["KONDUKTOR_CHECKPOINT_DIR"], "state.json")
state = json.loads(checkpoint.read_text()) if checkpoint.exists() else {"epoch": 0, "weights": [0, 0, 0]}
rows = [list(map(float, row)) for row in csv.reader(Path("/data/train.csv").read_text().splitlines())]
print(f"Starting after epoch {state['epoch']}.")

weights = state["weights"]
for epoch in range(state["epoch"] + 1, int(os.environ["EPOCHS"]) + 1):
    for x, y, label in rows:
        miss = label - 1 / (1 + math.exp(-(weights[0] * x + weights[1] * y + weights[2])))
        weights = [weight + 0.01 * miss * each for weight, each in zip(weights, (x, y, 1), strict=True)]
    # This pause stands for the time that a real epoch takes.
    time.sleep(float(os.environ["PAUSE"]))
    print(f"Epoch {epoch}")
    if epoch % 5 == 0:
        checkpoint.write_text(json.dumps({"epoch": epoch, "weights": weights}))

Path(os.environ["KONDUKTOR_OUTPUT_DIR"], "model.json").write_text(json.dumps(weights))
