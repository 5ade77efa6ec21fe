#!/usr/bin/env python3
"""Time one product on the CPU for each dtype of weights and each small number of tokens.

    batches.py [DTYPE ...] [--tokens 1 2 4 ...] [--shape 32768 4096] [other flags for opdock]

These are the products of decoding several sequences at once. Each kernel serves a range of token
counts, so a slow one shows as a time that is above its right-hand neighbour's. Choose a shape that
overflows the caches. Needs numpy and safetensors.
"""

import argparse

from graphs import Opdock, one_op

FLOATS = ["f32", "f16", "bf16"]
SMALL_BLOCKS = ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl", "mxfp4", "q1_0"]
LARGE_BLOCKS = ["q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("dtypes", nargs="*", default=FLOATS + SMALL_BLOCKS + LARGE_BLOCKS)
    Opdock.add_argument(parser)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 2, 4, 8, 12, 16, 24])
    parser.add_argument("--shape", nargs=2, type=int, default=[32768, 4096])
    args, flags = parser.parse_known_args()
    opdock = Opdock(args.opdock, ["--device", "cpu", *flags])

    def milliseconds(dtype: str, tokens: int) -> str:
        graph = one_op("mul_mat", (dtype, args.shape), ("f32", [tokens, args.shape[1]]))
        graph["inputs"]["x0"]["constant"] = True
        return f"{opdock.seconds(graph) * 1e3:.1f}"

    print("Milliseconds, by tokens.\n")
    print("| |", " | ".join(map(str, args.tokens)), "|\n" + "|---" * (len(args.tokens) + 1) + "|")
    for dtype in args.dtypes:
        times = (milliseconds(dtype, tokens) for tokens in args.tokens)
        print(f"| {dtype} |", " | ".join(times), "|", flush=True)


if __name__ == "__main__":
    main()
