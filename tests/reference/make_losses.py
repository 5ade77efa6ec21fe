#!/usr/bin/env python3
"""Write tests/reference/losses.json: PyTorch's losses as it trains each weight of two seeded models.

Each step is AdamW on one record, at a steady rate, with gradients clipped to 1. Needs torch and
transformers.
"""

import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

HERE = Path(__file__).parent
TOKENS = [3, 9, 27, 17, 19, 25, 11, 1, 3, 4, 30, 8]
STEPS, RATE = 8, 0.003


def losses(name: str) -> list[float]:
    model = AutoModelForCausalLM.from_pretrained(HERE / "architectures" / name, dtype=torch.float32)
    optimiser = torch.optim.AdamW(model.parameters(), lr=RATE, weight_decay=0)
    tokens, curve = torch.tensor([TOKENS]), []
    for _ in range(STEPS):
        loss = torch.nn.functional.cross_entropy(model(tokens).logits[0, :-1], tokens[0, 1:])
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        curve.append(round(loss.item(), 6))
    return curve


if __name__ == "__main__":
    curves = {name: losses(name) for name in ("llama3", "qwen3")}
    record = {"tokens": TOKENS, "lr": RATE, "losses": curves}
    (HERE / "losses.json").write_text(json.dumps(record) + "\n")
