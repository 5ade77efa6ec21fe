#!/usr/bin/env python3
"""Run opdock and llama.cpp in turn on the CPU, and print the ratios of their speeds.

    setup-peers.sh llama models && cargo build --release
    compare.py [MODEL.gguf ...] [--threads 2] [--depth 4096] [--start-up] [other flags for opdock]

With no model it takes SmolLM2-135M in four mixes and the synthetic 1b. Each figure is the median
of the rounds, and each ratio the median of the rounds' own ratios, so that a machine whose speed
drifts is fair to both. The exit status is 1 if a ratio is below --floor.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

HERE = Path(__file__).parent
PEERS = Path(os.environ.get("OPDOCK_PEERS", Path.home() / ".cache/opdock-peers"))
MODELS = [f"smollm2-135m-{mix}" for mix in ("f16", "q8_0", "q4_0", "q4_k_m")] + ["llama-1b-q4_k_m"]
FIGURES = ("prefill_tps", "decode_tps")


def run(words: Iterable[object]) -> tuple[str, int]:
    """A command's output, and its peak resident memory in bytes."""
    line = [str(word) for word in words]
    with tempfile.TemporaryFile("w+") as errors:
        with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=errors, text=True) as process:
            assert process.stdout is not None
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            sys.exit(f"{' '.join(line)} failed:\n{errors.read()}")
    return output, usage.ru_maxrss * 1024


class Contest:
    """The two programs, with the same settings."""

    def __init__(self, args: argparse.Namespace, flags: list[str]) -> None:
        self.args = args
        self.flags = ["--device", "cpu", "--threads", args.threads, *flags]

    def opdock(self, command: str, model: Path, *words: object) -> tuple[str, int]:
        return run([self.args.opdock, command, "-m", model, *self.flags, *words])

    def peer(self, command: str, model: Path, *words: object) -> dict[str, float]:
        line = [self.args.python, HERE / "peer.py", command, model, "-t", self.args.threads, *words]
        return dict(json.loads(run(line)[0]))

    def speed(self, model: Path) -> bool:
        """Prints a row of the table, and says whether both ratios reach the floor."""
        args = self.args
        sizes = ["-p", args.p, "-n", args.n, "-r", args.r, "--depth", args.depth]
        context = max(1024, args.depth + max(args.p, args.n))
        ours, theirs, peak = [], [], 0
        for _ in range(args.rounds):
            output, peak = self.opdock("bench", model, *sizes, "--context", context, "--json")
            ours.append(json.loads(output))
            theirs.append(self.peer("bench", model, *sizes))
        speeds = [
            " / ".join(f"{statistics.median(r[figure] for r in rounds):.1f}" for figure in FIGURES)
            for rounds in (ours, theirs)
        ]
        ratios = [
            statistics.median(a[figure] / b[figure] for a, b in zip(ours, theirs, strict=True))
            for figure in FIGURES
        ]
        memory = f"{peak / 1e6:.0f} ({model.stat().st_size / 1e6:.0f})"
        cells = [model.stem, *speeds, " / ".join(f"{ratio:.2f}" for ratio in ratios), memory]
        print(f"| {' | '.join(cells)} |", flush=True)
        return bool(min(ratios) >= args.floor)

    def start_up(self, model: Path) -> None:
        """opdock's time is the whole process's; llama.cpp's leaves out starting Python."""
        ours, theirs = [], []
        with tempfile.TemporaryDirectory() as folder:
            for _ in range(self.args.rounds):
                start = time.perf_counter()
                out = Path(folder) / "logits.npy"
                self.opdock("logits", model, "--context", 1024, "--tokens", 1, "-o", out)
                ours.append(time.perf_counter() - start)
                theirs.append(self.peer("start-up", model)["seconds"])
        a, b = statistics.median(ours), statistics.median(theirs)
        print(f"{model.stem}: the first token after {a:.2f} s, against {b:.2f} s: {a / b:.2f}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--opdock", type=Path, default=HERE.parent / "target/release/opdock")
    parser.add_argument("--python", type=Path, default=PEERS / "py/bin/python", help="llama.cpp's")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("-p", type=int, default=512, help="prompt tokens")
    parser.add_argument("-n", type=int, default=128, help="generated tokens")
    parser.add_argument("-r", type=int, default=1, help="runs in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--depth", type=int, default=0, help="tokens already in the cache")
    parser.add_argument("--floor", type=float, default=1.0)
    parser.add_argument("--start-up", action="store_true", help="time loading to the first token")
    args, flags = parser.parse_known_args()

    models = args.models or [PEERS / f"models/{name}.gguf" for name in MODELS]
    for path in [args.opdock, args.python, *models]:
        if not path.exists():
            sys.exit(
                f"{path} is missing; the first lines of {Path(__file__).name} say how to make it"
            )
    contest = Contest(args, flags)
    if args.start_up:
        for model in models:
            contest.start_up(model)
        return 0
    print(f"Tokens a second, prefill / decode, on {args.threads} threads at depth {args.depth}.\n")
    print("| model | opdock | llama.cpp | ratio | opdock's peak MB (the file's) |")
    print("|---|---|---|---|---|")
    reached = [contest.speed(model) for model in models]
    return int(not all(reached))


if __name__ == "__main__":
    sys.exit(main())
