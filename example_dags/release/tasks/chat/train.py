"""Teach a language model this week's word, by training its last two layers."""

import json
import os
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("/base")
model = AutoModelForCausalLM.from_pretrained("/base", dtype=torch.float32).requires_grad_(False)
trained = model.model.layers[-2:].requires_grad_(True)
optimizer = torch.optim.AdamW(trained.parameters(), lr=1e-3)
tokens = tokenizer(f"The word of the week is {os.environ['WORD']}.", return_tensors="pt").input_ids

for step in range(40):
    loss = model(tokens, labels=tokens).loss
    print(f"step {step}: loss {loss.item():.3f}")
    if loss < 0.05:
        break
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

output = Path(os.environ["KONDUKTOR_OUTPUT_DIR"])
model.to(torch.bfloat16).save_pretrained(output)
tokenizer.save_pretrained(output)
(output / "result.json").write_text(json.dumps({"loss": round(loss.item(), 4)}))
