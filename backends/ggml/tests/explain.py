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
PRODUCTS = {"mul_mat", "mul_mat_id", "out_prod", "conv_2d", "flash_attn"}
COMPARING = set("sgn step relu leaky_relu clamp hardsigmoid reglu l2_norm pool_2d".split())
NOT_FINITE = re.compile(r"NaN|\binf\b")
BLOCKS = re.compile(r"\bi?q\d_|mxfp4")
# The values that the kit gives to products to test their range.
OUTSIDE_F16 = re.compile(
    r"among \[65504|among \[60000|in -1e-8|in -1e-9|in -100000|in -1e20|, -2000000\.0,"
)


@dataclass
class Failure:
    """`op` made the wrong value. For a crash or a hang it is empty, which nothing explains."""

    op: str
    error: str
    graph: str


def distance(failure: Failure) -> float:
    """How far the value that the error names is from the right one."""
    values = re.search(r"is (\S+), not (\S+?)(;|$)", failure.error)
    return abs(float(values[1]) - float(values[2])) if values else float("inf")


def ties(failure: Failure) -> bool:
    """Random f32 values in a short row all differ, and have one right order."""
    distinct = re.match(r"t0 = f32\[(?:\d+, )*\d{1,3}\] in ", failure.graph)
    return failure.op in ORDERS and not distinct


def comparisons(failure: Failure) -> bool:
    texts = (failure.error, failure.graph)
    return failure.op in COMPARING and all(NOT_FINITE.search(text) for text in texts)


def hidden_keys(failure: Failure) -> bool:
    is_spoiled = re.search(r"with (NaN|-?inf) in \d+ rows", failure.graph)
    has_spread = NOT_FINITE.search(failure.error) or "is -3.4028235e38" in failure.error
    return failure.op == "flash_attn" and bool(is_spoiled and has_spread)


def half_range(failure: Failure) -> bool:
    is_saturated = re.search(r" is -?65504\.0, not", failure.error)
    return failure.op in PRODUCTS and bool(is_saturated or OUTSIDE_F16.search(failure.graph))


def long_sums(failure: Failure) -> bool:
    is_long = re.search(r"t2 = f16\[\d+, \d{5,},", failure.graph)
    return failure.op == "flash_attn" and bool(is_long) and distance(failure) < 1e-3


def quantised_nan(failure: Failure) -> bool:
    texts = (failure.error, failure.graph)
    is_quantised = failure.op in PRODUCTS - {"flash_attn"} and BLOCKS.search(failure.graph)
    return bool(is_quantised) and all(NOT_FINITE.search(text) for text in texts)


def rounding(failure: Failure) -> bool:
    """No half of a byte in the first wrong block is off by more than one."""
    blocks = re.search(r"bytes \[(.*?)\], not \[(.*?)\]", failure.error)
    if not blocks or not BLOCKS.search(failure.graph):
        return False
    if failure.op == "get_rows" and "set_rows" in failure.graph:
        # It reads back such blocks, in which few values meet a tie.
        counts = re.search(r"(\d+) of (\d+) are wrong", failure.error)
        return bool(counts and int(counts[1]) < int(counts[2]) / 20)
    # In q5_0 and q5_1 the fifth bits, which are among the first 8 bytes, carry.
    start = 16 if "q5_" in failure.graph else 0
    found, wanted = (block.replace(", ", "")[start:] for block in blocks.groups())
    steps = {(int(a, 16) - int(b, 16)) % 16 for a, b in zip(found, wanted, strict=True)}
    return failure.op in ("cast", "set_rows") and len(found) > 16 and steps <= {0, 1, 15}


def subnormals(failure: Failure) -> bool:
    ops = ("sgn", "step", "log", "sqrt", "floor", "ceil")
    return failure.op in ops and "among [1e-40, -1e-40" in failure.graph


def near_zero(failure: Failure) -> bool:
    return failure.op in ("tanh", "elu", "sin") and distance(failure) < 1e-6


def nan_to_bf16(failure: Failure) -> bool:
    return "bf16" in failure.graph and bool(
        re.search(r"is -0\.0, not (exactly )?NaN", failure.error)
    )


DIFFERENCES: dict[str, Callable[[Failure], bool]] = {
    "ties": ties,
    "NaN in comparisons": comparisons,
    "NaN in quantised products": quantised_nan,
    "hidden keys": hidden_keys,
    "f16's range": half_range,
    "long sums": long_sums,
    "rounding to blocks": rounding,
    "subnormals": subnormals,
    "near zero": near_zero,
    "NaN to bf16": nan_to_bf16,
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
