#!/usr/bin/env python3
"""Compare a model's next-token distributions on a device with those on the CPU.

    compare_logits.py MODEL [--device vulkan] [--batch 1 7 512] [other flags for opdock]

The figure is the mean KL divergence over the first tokens of prose.txt. Each side rounds its
activations in its own way, so the limit is that for two runtimes on one quantised file. The exit
status is 1 past it. Needs numpy and safetensors.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from graphs import Opdock
from numpy.typing import NDArray

LIMIT = 0.015
TEXT = Path(__file__).parent / "prose.txt"


def output_of(*words: str | Path) -> str:
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def log_probabilities(*command: str | Path) -> NDArray[np.float64]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "logits.npy")
        output_of(*command, "-o", file)
        logits = np.load(file).astype(np.float64)
    logits -= logits.max(-1, keepdims=True)
    return np.asarray(logits - np.log(np.exp(logits).sum(-1, keepdims=True)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    Opdock.add_argument(parser)
    parser.add_argument("model")
    parser.add_argument("--device", default="vulkan")
    parser.add_argument("--batch", nargs="+", default=["1", "7", "512"])
    parser.add_argument("--tokens", type=int, default=256)
    args, flags = parser.parse_known_args()

    run = ["run", "-m", args.model, "--device", "cpu", "--raw", "--json", "-n", "0", "--"]
    ids = json.loads(output_of(args.opdock, *run, TEXT.read_text()))["prompt_ids"][: args.tokens]
    logits = [args.opdock, "logits", "-m", args.model, "--tokens", ",".join(map(str, ids))]
    expected = log_probabilities(*logits, "--device", "cpu")
    failed = False
    for batch in args.batch:
        got = log_probabilities(*logits, "--device", args.device, "--batch", batch, *flags)
        divergence = (np.exp(expected) * (expected - got)).sum(-1).mean()
        same = (got.argmax(-1) == expected.argmax(-1)).mean()
        print(f"batch {batch:>3}: KL {divergence:.1e}, the same top token at {same:.1%}")
        failed |= not divergence <= LIMIT
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
