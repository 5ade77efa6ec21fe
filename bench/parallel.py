#!/usr/bin/env python3
"""Measure several sequences that decode together: their rate, and their distance from a lone one.

    parallel.py MODEL.gguf [--sequences 8] [--only kl|rates] [--device cpu] [other flags for opdock]

Each sequence gets its own seeded tokens, one in each step. The distance is the mean KL divergence of
its next-token distributions from those that it gets alone. The exit status is 1 if one is past the
limit. Needs numpy.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

# What another order of summation may cost a quantised model, whose products round their inputs.
LIMIT = 0.015


def opdock(args: argparse.Namespace, *words: object) -> dict[str, float]:
    line = [str(word) for word in (args.opdock, *words, "-m", args.model, "--json", *args.flags)]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return dict(json.loads(done.stdout))


def log_probabilities(args: argparse.Namespace, texts: NDArray[np.int64]) -> NDArray[np.float64]:
    """[sequences, tokens, vocabulary], with one token of each sequence in a step."""
    tokens = [f"--tokens={','.join(map(str, text))}" for text in texts]
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "logits.npy")
        opdock(args, "logits", *tokens, "--batch", len(texts), "-o", out)
        logits = np.load(out).astype(np.float64).reshape(*texts.shape, -1)
    logits -= logits.max(-1, keepdims=True)
    return np.asarray(logits - np.log(np.exp(logits).sum(-1, keepdims=True)))


def report_distances(args: argparse.Namespace) -> bool:
    texts = np.random.default_rng(1).integers(3, 1000, (args.sequences, args.tokens))
    together = log_probabilities(args, texts)
    alone = np.concatenate([log_probabilities(args, text[None]) for text in texts])
    own, neighbours = (
        (np.exp(alone) * (alone - np.roll(together, shift, 0))).sum(-1).mean(-1) for shift in (0, 1)
    )
    print(
        f"KL from alone: mean {own.mean():.1e}, worst sequence {own.max():.1e} (limit {LIMIT});"
        f" from another sequence: {neighbours.min():.2f} or more"
    )
    return bool(own.max() <= LIMIT)


def report_rates(args: argparse.Namespace) -> None:
    one = opdock(args, "bench", "-n", args.tokens)
    rate = opdock(args, "bench", "-p", 0, "-n", args.tokens, "--parallel", args.sequences)
    prefill, alone, together = one["prefill_tps"], one["decode_tps"], rate["decode_tps"]
    print(
        f"tokens/s: prefill {prefill:.1f}, one sequence {alone:.1f}, {args.sequences} {together:.1f};"
        f" {together / alone:.2f} times one, {together / prefill:.2f} of prefill"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--opdock", type=Path, default="target/release/opdock")
    parser.add_argument("--sequences", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=32, help="in each sequence")
    parser.add_argument("--only", choices=["kl", "rates"])
    args, flags = parser.parse_known_args()
    args.flags = flags
    if args.only != "kl":
        report_rates(args)
    return int(args.only != "rates" and not report_distances(args))


if __name__ == "__main__":
    sys.exit(main())
