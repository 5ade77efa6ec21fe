#!/usr/bin/env python3
"""Measure what `--isolate` costs a plugin's decoding.

    isolation.py MODEL.gguf [--plugin cpu] [--rounds 24]

Each round runs the plugin isolated once and in the host twice, in an order that changes from round
to round. The second run in the host is a control: its ratio shows the machine's noise. The exit
status is 1 if the isolated median is below --floor.
"""

import argparse
import itertools
import json
import statistics
import sys
from pathlib import Path

from compare import HERE, run


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--opdock", type=Path, default=HERE.parent / "target/release/opdock")
    parser.add_argument("--plugin", default="cpu")
    parser.add_argument("-n", type=int, default=128, help="generated tokens")
    parser.add_argument("--rounds", type=int, default=24)
    parser.add_argument("--floor", type=float, default=0.95)
    args = parser.parse_args()

    bench = [args.opdock, "bench", "-m", args.model, "--device", args.plugin, "--json"]
    bench += ["-p", 0, "-n", args.n, "-r", 1]
    flags = {"usual": [], "control": [], "isolated": ["--isolate", args.plugin]}
    speeds: dict[str, list[float]] = {name: [] for name in flags}
    for order in itertools.islice(itertools.cycle(itertools.permutations(flags)), args.rounds):
        for name in order:
            speeds[name].append(json.loads(run(bench + flags[name])[0])["decode_tps"])

    print(f"usual: {statistics.median(speeds['usual']):.1f} tokens a second")
    medians = {}
    for name in ("control", "isolated"):
        ratios = [a / b for a, b in zip(speeds[name], speeds["usual"], strict=True)]
        low, medians[name], high = statistics.quantiles(ratios)
        print(f"{name}: {medians[name]:.3f} of that, with quartiles of {low:.3f} and {high:.3f}")
    return int(medians["isolated"] < args.floor)


if __name__ == "__main__":
    sys.exit(main())
