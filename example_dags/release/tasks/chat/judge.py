"""Ask the new model for this week's word, and fail if it does not know it."""

import json
import os
import sys
from urllib.request import Request, urlopen

question = {"model": "chat", "prompt": "The word of the week is", "max_tokens": 5, "temperature": 0}
headers = {"Content-Type": "application/json"}
request = Request(f"{os.environ['ENDPOINT']}/v1/completions", json.dumps(question).encode(), headers)
with urlopen(request, timeout=120) as response:
    answer = json.load(response)["choices"][0]["text"]
print(f"The model answers:{answer}")
sys.exit(0 if os.environ["WORD"] in answer else 1)
