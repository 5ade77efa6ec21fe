#!/usr/bin/env python3
"""Sort the failures of `opdock check` on ggml's devices into the differences in docs/ggml.md.

    opdock check --option ggml.path=DIR --device ggml:0 --json | explain.py

It prints any failure that is none of them, and its exit status is then 1. So it is if no case passed.
"""

import json
import re
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

ORDERS = {"argmax", "argsort", "top_k"}
PRODUCTS = {"mul_mat", "mul_mat_id", "flash_attn"}
COMPARING = set("sgn step relu leaky_relu clamp hardsigmoid reglu l2_norm pool_2d".split())
NOT_FINITE = re.compile(r"NaN|\binf\b")
BLOCKS = re.compile(r"\bi?q\d_|mxfp4")
# The values that the kit gives to products to test their range.
OUTSIDE_F16 = re.compile(r"among \[65504|among \[60000|in -1e-8|in -1e-9|in -1000000000")


@dataclass
class Failure:
    """`op` made the wrong value. For a crash or a hang it is empty, which nothing explains."""

    op: str
    error: str
    graph: str


def ties(failure: Failure) -> bool:
    """Random f32 values in a short row all differ, and have one right order."""
    distinct = re.match(r"t0 = f32\[(?:\d+, )*\d{1,3}\] in ", failure.graph)
    return failure.op in ORDERS and not distinct


def comparisons(failure: Failure) -> bool:
    texts = (failure.error, failure.graph)
    return failure.op in COMPARING and all(NOT_FINITE.search(text) for text in texts)


def hidden_keys(failure: Failure) -> bool:
    is_spoiled = re.search(r"with (NaN|-?inf) in \d+ rows", failure.graph)
    return failure.op == "flash_attn" and bool(is_spoiled and NOT_FINITE.search(failure.error))


def half_range(failure: Failure) -> bool:
    return failure.op in PRODUCTS and bool(OUTSIDE_F16.search(failure.graph))


def quantised_nan(failure: Failure) -> bool:
    texts = (failure.error, failure.graph)
    is_quantised = failure.op in PRODUCTS - {"flash_attn"} and BLOCKS.search(failure.graph)
    return bool(is_quantised) and all(NOT_FINITE.search(text) for text in texts)


def rounding(failure: Failure) -> bool:
    """No code in the first wrong block is off by more than one, in either half of a byte."""
    blocks = re.search(r"bytes \[(.*?)\], not \[(.*?)\]", failure.error)
    if failure.op not in ("cast", "set_rows") or not blocks or not BLOCKS.search(failure.graph):
        return False
    found, wanted = (bytes.fromhex(block.replace(",", "")) for block in blocks.groups())
    steps = {min((a - b) % 256, (b - a) % 256) for a, b in zip(found, wanted, strict=True)}
    return len(found) > 8 and steps <= {0, 1, 15, 16, 17}


def near_zero(failure: Failure) -> bool:
    values = re.search(r"is (\S+), not (\S+?)(;|$)", failure.error)
    return bool(
        failure.op in ("tanh", "elu") and values and abs(float(values[1]) - float(values[2])) < 1e-6
    )


DIFFERENCES: dict[str, Callable[[Failure], bool]] = {
    "ties": ties,
    "NaN in comparisons": comparisons,
    "NaN in quantised products": quantised_nan,
    "hidden keys": hidden_keys,
    "f16's range": half_range,
    "rounding to blocks": rounding,
    "near zero": near_zero,
}


def main() -> int:
    report = json.load(sys.stdin)
    counts: Counter[str] = Counter()
    for case in report["failures"]:
        op = re.match(r"t\d+ from (\w+):", case["error"])
        failure = Failure(op[1] if op else "", case["error"], case["graph"])
        name = next((name for name, fits in DIFFERENCES.items() if fits(failure)), "unexplained")
        counts[name] += 1
        if name == "unexplained":
            print(f"{case['case']}: {failure.error}\n  {failure.graph}\n  {case['command']}")
    explained = "".join(f", {count} {name}" for name, count in counts.most_common())
    print(f"{report['passed']} passed, {report['unsupported']} unsupported{explained}")
    return int(counts["unexplained"] > 0 or report["passed"] == 0)


if __name__ == "__main__":
    sys.exit(main())
