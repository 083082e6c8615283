"""Score the model that the task before this one trained."""

import csv
import json
import os
from pathlib import Path

a, b, c = json.loads(Path("/model/model.json").read_text())
rows = [list(map(float, row)) for row in csv.reader(Path("/data/test.csv").read_text().splitlines())]
accuracy = sum((a * x + b * y + c > 0) == label for x, y, label in rows) / len(rows)
print(f"The model places {accuracy:.1%} of the held-out points correctly.")
Path(os.environ["KONDUKTOR_OUTPUT_DIR"], "result.json").write_text(json.dumps({"accuracy": accuracy}))
