#!/usr/bin/env python3
"""Check that casts to and from the block formats give the bits that the gguf package gives.

    compare_blocks.py [--device cpu] [other flags for opdock]

Any NaN will do for another. The exit status is 1 if a format differs. Needs numpy, gguf and
safetensors.
"""

import argparse
import sys
from typing import Any

import gguf
import numpy as np
from graphs import Opdock, one_op
from numpy.typing import NDArray

WRITABLE = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0"]
READ_ONLY = ["q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs", "mxfp4"]
ROWS, COLUMNS = 2048, 768


def bits(values: NDArray[Any]) -> NDArray[np.uint32]:
    return np.where(np.isnan(values), np.float32("nan"), values).view(np.uint32)


def wrong_values(opdock: Opdock, dtype: str, random: np.random.Generator) -> int:
    """Decodes random bytes, so the scales include subnormals, infinities and NaN."""
    kind = gguf.GGMLQuantizationType[dtype.upper()]
    shape = gguf.quant_shape_to_byte_shape((ROWS, COLUMNS), kind)
    blocks = random.integers(0, 256, shape, np.uint8)
    got = opdock.run(one_op("cast", (dtype, [ROWS, COLUMNS]), dtype="f32"), blocks)
    return int((bits(got) != bits(gguf.dequantize(blocks, kind))).sum())


def wrong_bytes(opdock: Opdock, dtype: str, random: np.random.Generator) -> int:
    """Encodes rows of many sizes: normal values, small integers that tie often, and zeros."""
    values = random.standard_normal((ROWS, COLUMNS))
    values[1::2] = random.integers(-8, 9, (ROWS // 2, COLUMNS))
    values[0] = 0
    rows = (values * 2.0 ** random.integers(-30, 14, (ROWS, 1))).astype(np.float32)
    got = opdock.run(one_op("cast", ("f32", [ROWS, COLUMNS]), dtype=dtype), rows)
    return int((got != gguf.quantize(rows, gguf.GGMLQuantizationType[dtype.upper()])).sum())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    Opdock.add_argument(parser)
    parser.add_argument("--device", default="cpu")
    args, flags = parser.parse_known_args()
    opdock = Opdock(args.opdock, ["--device", args.device, *flags])
    random = np.random.default_rng(0)
    np.seterr(all="ignore")

    failed = False
    for verb, count, dtypes in (
        ("decode", wrong_values, WRITABLE + READ_ONLY),
        ("encode", wrong_bytes, WRITABLE),
    ):
        for dtype in dtypes:
            wrong = count(opdock, dtype, random)
            print(f"{verb} {dtype:7} {f'{wrong} differ' if wrong else 'identical'}")
            failed |= wrong > 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
