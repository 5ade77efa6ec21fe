#!/usr/bin/env python3
"""Compare opdock's perplexity with llama.cpp's, and with its own under a q8_0 cache.

    compare_perplexity.py MODEL.gguf... [--text FILE] [--device cpu]

llama.cpp tokenizes the text and gives the logits. They are scored as its llama-perplexity scores
them: the second half of each window of 512. The exit status is 1 if a figure is past its limit.
Needs numpy and llama-cpp-python.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import llama_cpp
import numpy as np

WINDOW = 512
PEER_LIMIT, CACHE_LIMIT = 0.005, 0.01


def llama_cpp_perplexity(model: Path, text: bytes) -> float:
    llm = llama_cpp.Llama(str(model), n_ctx=WINDOW, logits_all=True, verbose=False)
    start, tokens = llm.tokenize(b""), llm.tokenize(text)
    surprises = []
    for end in range(WINDOW, len(tokens) + 1, WINDOW):
        window = start + tokens[end - WINDOW + len(start) : end]
        llm.reset()
        llm.eval(window)
        for logits, token in zip(
            llm.scores[WINDOW // 2 :], window[WINDOW // 2 + 1 :], strict=False
        ):
            total = np.exp(logits - logits.max()).sum(dtype=np.float64)
            surprises.append(np.log(total) + logits.max() - logits[token])
    return float(np.exp(np.mean(surprises)))


def opdock_perplexity(args: argparse.Namespace, model: Path, cache: str) -> float:
    line = [args.opdock, "perplexity", args.text, "-m", model, "--json"]
    line += ["--kv-type", cache, "--device", args.device]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return float(json.loads(done.stdout)["perplexity"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--opdock", type=Path, default="target/release/opdock")
    parser.add_argument("--text", type=Path, default="/usr/share/common-licenses/GPL-3")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    failed = False
    for model in args.models:
        peer = llama_cpp_perplexity(model, args.text.read_bytes())
        ours, rounded = (opdock_perplexity(args, model, kv) for kv in ("f16,f16", "q8_0,q8_0"))
        from_peer, from_cache = ours / peer - 1, rounded / ours - 1
        print(
            f"{model.stem}: llama.cpp {peer:.4f}, opdock {ours:.4f} ({from_peer:+.2%}),"
            f" with a q8_0 cache {rounded:.4f} ({from_cache:+.2%})",
            flush=True,
        )
        failed |= not (abs(from_peer) <= PEER_LIMIT and abs(from_cache) < CACHE_LIMIT)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
