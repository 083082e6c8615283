"""Learn which points lie above a line. The more samples, the better the model."""

import json
import math
import os
import random
from pathlib import Path


def points(count: int, seed: int) -> list[tuple[float, float, bool]]:
    draw = random.Random(seed).uniform
    return [(x, y, y > 2 * x + 0.3) for x, y in ((draw(-1, 1), draw(-1, 1)) for _ in range(count))]


a = b = c = 0.0
rate = float(os.environ.get("RATE", "0.1"))
for x, y, above in points(int(os.environ["SAMPLES"]), seed=1) * 10:
    step = rate * (above - 1 / (1 + math.exp(-(a * x + b * y + c))))
    a, b, c = a + step * x, b + step * y, c + step

# Every run uses the same test points, so that the scores of different runs can be compared.
held_out = points(1000, seed=0)
accuracy = sum((a * x + b * y + c > 0) == above for x, y, above in held_out) / len(held_out)
print(f"The model places {accuracy:.1%} of the held-out points correctly.")

output = Path(os.environ["KONDUKTOR_OUTPUT_DIR"])
# Without a bucket the model cannot be uploaded, and writing it would fail the task.
if "KONDUKTOR_OUTPUT_URI" in os.environ:
    (output / "model.json").write_text(json.dumps([a, b, c]))
(output / "result.json").write_text(json.dumps({"accuracy": accuracy}))
