#!/usr/bin/env python3
"""Train one LoRA adapter with opdock and with PyTorch and peft, and compare the two runs.

    compare_training.py [MODEL] [--steps 20] [--batch 2] [--seq 256] [--lr R] [opdock's flags]

Both start from the adapter that `opdock train --steps 0` writes, and take the same batches of seeded
windows of prose.txt, with AdamW at a steady rate and gradients clipped to 1. PyTorch runs in f32 on
the CPU, in a process of its own, with its default attention. A speed is the median of the steps after
the first, and memory is the peak resident size. The exit status is 1 if a loss differs by 1%, or if
the cosine between the adapters' changes is under 0.99. Needs torch, transformers and peft.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file


@dataclass
class Run:
    losses: list[float]
    speed: float
    megabytes: float


def measure(*words: object) -> Run:
    """Runs a command that writes a line of JSON for each step."""
    with subprocess.Popen([str(word) for word in words], stdout=subprocess.PIPE) as child:
        steps = [json.loads(line) for line in child.stdout or []]
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = status
    if status:
        sys.exit(f"{words[0]} failed")
    speed = statistics.median([step["tps"] for step in steps[1:]] or [0])
    return Run([step["loss"] for step in steps], speed, usage.ru_maxrss / 1024)


def write_data(args: argparse.Namespace, path: Path) -> None:
    from transformers import AutoTokenizer

    text = Path(__file__).with_name("prose.txt").read_text()
    ids = AutoTokenizer.from_pretrained(args.model)(text)["input_ids"]
    starts = random.Random(1).choices(range(len(ids)), k=args.steps * args.batch)
    ids *= 2 + args.seq // len(ids)
    lines = [json.dumps({"tokens": ids[start : start + args.seq + 1]}) for start in starts]
    path.write_text("\n".join(lines))


def train_with_torch(args: argparse.Namespace, folder: Path) -> None:
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model = PeftModel.from_pretrained(base, folder / "start", is_trainable=True).train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(trained, lr=args.lr, weight_decay=0)
    lines = (folder / "data.jsonl").read_text().splitlines()
    for batch in torch.tensor([json.loads(line)["tokens"] for line in lines]).split(args.batch):
        began = time.perf_counter()
        logits = model(batch[:, :-1], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        del logits
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        speed = args.batch * args.seq / (time.perf_counter() - began)
        print(json.dumps({"loss": loss.item(), "tps": speed}), flush=True)
    model.save_pretrained(folder / "torch")


def adapter(folder: Path) -> NDArray[np.float64]:
    tensors = load_file(folder / "adapter_model.safetensors")
    return np.concatenate([tensors[name].ravel() for name in sorted(tensors)], dtype=np.float64)


def compare(args: argparse.Namespace, flags: list[str], folder: Path) -> bool:
    peer = [sys.executable, __file__, *sys.argv[1:], "--folder", folder, "--role"]
    # A child's peak memory starts at its parent's, so this process loads no large library.
    measure(*peer, "data")
    train = [args.opdock, "train", "-m", args.model, "--data", folder / "data.jsonl", "--json"]
    train += ["--batch", args.batch, "--seq", args.seq, *flags]
    measure(*train, "--steps", 0, "-o", folder / "start")
    train += ["--lr", args.lr, "--warmup", 0, "--decay", "none", "--no-shuffle"]
    ours = measure(*train, "--lora", folder / "start", "-o", folder / "opdock")
    theirs = measure(*peer, "torch")

    worst = max(abs(a / b - 1) for a, b in zip(ours.losses, theirs.losses, strict=True))
    a, b = (adapter(folder / name) - adapter(folder / "start") for name in ("opdock", "torch"))
    cosine = float(a @ b / np.linalg.norm(a) / np.linalg.norm(b))
    for name, run in ("opdock", ours), ("PyTorch", theirs):
        print(
            f"{name}: loss {run.losses[0]:.4f} to {run.losses[-1]:.4f},"
            f" {run.speed:.1f} tokens a second, {run.megabytes:.0f} MB"
        )
    print(
        f"losses differ by at most {worst:.1e}; cosine {cosine:.6f};"
        f" {ours.speed / theirs.speed:.2f} times the speed in"
        f" {ours.megabytes / theirs.megabytes:.2f} of the memory"
    )
    return worst < 0.01 and cosine >= 0.99


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--opdock", type=Path, default="target/release/opdock")
    for name, default in ("steps", 20), ("batch", 2), ("seq", 256), ("lr", 1e-3):
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--role", choices=["data", "torch"], help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args, flags = parser.parse_known_args()
    if args.role == "data":
        write_data(args, args.folder / "data.jsonl")
    elif args.role == "torch":
        train_with_torch(args, args.folder)
    else:
        with tempfile.TemporaryDirectory() as folder:
            return int(not compare(args, flags, Path(folder)))
    return 0


if __name__ == "__main__":
    sys.exit(main())
