#!/usr/bin/env python3
"""Compare f16 `neg` on the CPU with a threaded memory copy of the same size.

    stream.py [--mib 1024] [--threads N] [--rounds 3] [other flags for opdock]

The copy is the C library's memmove, with an equal share for each thread. The two take turns, and
the medians are compared. The exit status is 1 below 80%. Needs numpy and safetensors.
"""

import argparse
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from graphs import Opdock, one_op

FLOOR = 0.8
COPIES = 9


def copy_seconds(size: int, threads: int) -> float:
    source, target = np.ones(size, np.uint8), np.ones(size, np.uint8)
    shares = np.array_split(target, threads), np.array_split(source, threads)
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(COPIES):
            start = time.perf_counter()
            list(pool.map(np.copyto, *shares))
            times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    Opdock.add_argument(parser)
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    args, flags = parser.parse_known_args()
    opdock = Opdock(args.opdock, ["--device", "cpu", "--threads", str(args.threads), *flags])
    size = args.mib << 20
    graph = one_op("neg", ("f16", [size // 2]))

    rounds = [(copy_seconds(size, args.threads), opdock.seconds(graph)) for _ in range(args.rounds)]
    copy, neg = (statistics.median(times) for times in zip(*rounds, strict=True))
    for name, seconds in ("copy", copy), ("neg", neg):
        print(f"{name:4} {seconds * 1e3:7.1f} ms {2 * size / seconds / 1e9:6.1f} GB/s in and out")
    print(f"neg runs at {copy / neg:.0%} of the copy's speed, on {args.threads} threads")
    return int(copy / neg < FLOOR)


if __name__ == "__main__":
    sys.exit(main())
