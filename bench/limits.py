#!/usr/bin/env python3
"""Compare the CPU plugin with this processor's ceilings, and with itself under harder loads.

    limits.py [MODEL.gguf ...] [--threads N] [--rounds 3] [other flags for opdock]

The ceilings come from limits.c, which is built with `cc` and takes turns with opdock. Each share
is the median of the rounds' own. A decode step is taken to read the model's file once, as it does
where the embedding is also the output matrix. Needs numpy and safetensors.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from graphs import Opdock, one_op

SIDE = 1024
SEQUENCES = 8
THREADS_PER_CORE = 4


class Gauge:
    """Takes each figure in turn with the one that it is a share of."""

    def __init__(self, args: argparse.Namespace, flags: list[str], limits: Path) -> None:
        self.args, self.flags, self.limits = args, flags, limits

    def opdock(self, threads_per_core: int = 1) -> Opdock:
        threads = str(self.args.threads * threads_per_core)
        return Opdock(self.args.opdock, ["--device", "cpu", "--threads", threads, *self.flags])

    def ceiling(self, name: str) -> float:
        settings = os.environ | {"OMP_NUM_THREADS": str(self.args.threads)}
        return float(json.loads(subprocess.check_output([self.limits], env=settings))[name])

    def row(self, title: str, part: Callable[[], float], whole: Callable[[], float]) -> None:
        rounds = [(part(), whole()) for _ in range(self.args.rounds)]
        a, b = (statistics.median(figures) for figures in zip(*rounds, strict=True))
        share = statistics.median(a / b for a, b in rounds)
        print(f"| {title} | {a:.1f} | {b:.1f} | {share:.0%} |", flush=True)

    def product(self) -> None:
        graph = one_op("mul_mat", ("f32", [SIDE, SIDE]), ("f32", [SIDE, SIDE]))
        self.row(
            f"f32 product of {SIDE}³, GFLOP/s, against the peak",
            lambda: 2 * SIDE**3 / self.opdock().seconds(graph) / 1e9,
            lambda: self.ceiling("f32_gflop_s"),
        )

    def model(self, model: Path) -> None:
        def decode(*words: str, threads_per_core: int = 1) -> float:
            rates = self.opdock(threads_per_core).rates(model, "-p", "0", "-n", "32", *words)
            return rates["decode_tps"]

        self.row(
            f"{model.stem}: decode, GB/s, against the read bandwidth",
            lambda: decode() * model.stat().st_size / 1e9,
            lambda: self.ceiling("read_gb_s"),
        )
        self.row(
            f"{model.stem}: decode with {THREADS_PER_CORE} threads a core, against 1",
            lambda: decode(threads_per_core=THREADS_PER_CORE),
            decode,
        )
        self.row(
            f"{model.stem}: decode of {SEQUENCES} sequences, against prefill",
            lambda: decode("--parallel", str(SEQUENCES), "-r", "1"),
            lambda: self.opdock().rates(model, "-n", "0", "-r", "1")["prefill_tps"],
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("models", nargs="*", type=Path)
    Opdock.add_argument(parser)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    args, flags = parser.parse_known_args()

    with tempfile.TemporaryDirectory() as folder:
        source, limits = Path(__file__).with_suffix(".c"), Path(folder, "limits")
        subprocess.run(["cc", "-O2", "-march=native", "-fopenmp", source, "-o", limits], check=True)
        gauge = Gauge(args, flags, limits)
        print(f"On {args.threads} threads. Rates with no unit are tokens a second.\n")
        print("| | measured | against | share |\n|---|---|---|---|")
        gauge.product()
        for model in args.models:
            gauge.model(model)


if __name__ == "__main__":
    main()
