#!/usr/bin/env python3
"""Check and time the CUDA plugin on a machine with an NVIDIA GPU.

    synth_gguf.py llama-8b q4_k_m 8b.gguf
    cuda.py --real SmolLM2.gguf --models 8b.gguf [MORE.gguf ...] [--parts PART ...] [opdock's flags]

The parts about the cache, the start and the budget use the first of --models. The exit status is 1
if a check fails; speeds are only printed. Needs numpy and safetensors.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from graphs import Opdock, one_op
from numpy.typing import NDArray

# The mean KL divergence that opdock allows between two runs of a quantised model.
MOST_DIVERGENCE = 0.015
TOKENS = ",".join(str(token) for token in range(100, 2800, 37))
DEPTH = 8192


class Machine:
    """Each public method is a part, and says whether it passed."""

    def __init__(self, args: argparse.Namespace, flags: list[str]) -> None:
        self.args, self.flags = args, flags
        self.cuda = Opdock(args.opdock, ["--device", "cuda", *flags])

    def _run(self, *words: object, cache: str | None = None) -> subprocess.CompletedProcess[str]:
        line = [str(word) for word in (self.args.opdock, *words, *self.flags)]
        env = os.environ | ({"XDG_CACHE_HOME": cache, "CUDA_CACHE_DISABLE": "1"} if cache else {})
        return subprocess.run(line, capture_output=True, text=True, env=env, check=False)

    def _log_probabilities(self, *words: object) -> tuple[NDArray[np.float64], str]:
        """For each of TOKENS; and what the command says about its devices."""
        with tempfile.NamedTemporaryFile(suffix=".npy") as file:
            done = self._run(
                "logits", "-m", self.args.real, "--tokens", TOKENS, "-o", file.name, *words
            )
            if done.returncode:
                sys.exit(done.stderr)
            logits = np.load(file.name).astype(np.float64)
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True), done.stderr.strip()

    def check(self) -> bool:
        line = [self.args.opdock, "check", *self.cuda.flags]
        return subprocess.run(line, check=False).returncode == 0

    def logits(self) -> bool:
        """The real model against the CPU: as a prompt, token by token, and split three ways."""
        right, _ = self._log_probabilities("--device", "cpu")
        # Vulkan takes a layer or two. CUDA has room for some of the rest, and one CPU thread is
        # slow enough to leave it that.
        size = self.args.real.stat().st_size
        limits = [f"--memory-limit=vulkan:0={size // 12}", f"--memory-limit=cuda:0={size * 4 // 5}"]
        limits.append("--threads=1")
        passed = True
        for name, count, words in [
            ("a prompt", 1, ["--device=cuda"]),
            ("single tokens", 1, ["--device=cuda", "--batch=1"]),
            ("split", 3, ["--device=cpu,vulkan,cuda", "--prefer=vulkan:0", "--batch=1", *limits]),
        ]:
            found, devices = self._log_probabilities(*words)
            divergence = (np.exp(right) * (right - found)).sum(axis=1).mean()
            print(f"{name}: KL {divergence:.2g} from the CPU\n{devices}")
            passed &= divergence <= MOST_DIVERGENCE and devices.count(" runs ") == count
        return bool(passed)

    def choice(self) -> bool:
        """With no flags the card is used through CUDA, and not through Vulkan too."""
        plan = json.loads(self._run("plan", "-m", self.args.models[0], "--json").stdout)
        used = {node["device"] for node in plan["nodes"]} - {None}
        print("with no flags:", *sorted(used))
        return "cuda:0" in used and "vulkan:0" not in used

    def speed(self) -> bool:
        for model in self.args.models:
            prefill, decode = map(self.cuda.rates(model).__getitem__, ("prefill_tps", "decode_tps"))
            print(f"{model.stem}: {prefill:,.0f} / {decode:,.0f} tokens a second")
        return True

    def depth(self) -> bool:
        def milliseconds(depth: int) -> float:
            words = ["-p", "0", "-n", "32", "--depth", str(depth)]
            return 1e3 / self.cuda.rates(self.args.models[0], *words)["decode_tps"]

        print(f"{DEPTH:,} cached tokens add {milliseconds(DEPTH) - milliseconds(0):.2f} ms")
        return True

    def stream(self) -> bool:
        size = 1 << 30
        seconds = self.cuda.seconds(one_op("silu", ("f16", [size // 2])))
        print(f"f16 silu over 1 GiB: {2 * size / seconds / 1e12:.2f} TB/s in and out")
        return True

    def start(self) -> bool:
        """The whole process, for a prompt of 32 tokens and one more, from empty caches on. The second
        start ends the self-test, if the first had no time to."""
        words = ["bench", "-m", self.args.models[0], "-p", 32, "-n", 1, "-r", 1, "--device=cuda"]
        with tempfile.TemporaryDirectory() as cache:
            for name in "first", "second", "third":
                began = time.perf_counter()
                self._run(*words, cache=cache).check_returncode()
                print(f"first token of the {name} start: {time.perf_counter() - began:.1f} s")
        return True

    def budget(self) -> bool:
        """A model that is too large is refused by the card alone, and spills with the CPU."""
        model = self.args.models[0]
        limit = f"--memory-limit=cuda:0={model.stat().st_size // 2}"
        words = ["bench", "-m", model, "-p", 0, "-n", 1, "-r", 1, limit]
        alone, spilt = (self._run(*words, "--device", names) for names in ("cuda", "cuda,cpu"))
        print(alone.stderr + spilt.stderr, end="")
        return (alone.returncode, spilt.returncode) == (1, 0)


def main() -> int:
    parts = [name for name in vars(Machine) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    Opdock.add_argument(parser)
    parser.add_argument("--real", type=Path, required=True, help="a small model with real weights")
    parser.add_argument("--models", type=Path, nargs="+", required=True, help="the models to time")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    args, flags = parser.parse_known_args()
    machine = Machine(args, flags)
    failed = [part for part in args.parts if not getattr(machine, part)()]
    if failed:
        print("failed:", *failed)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
