#!/usr/bin/env python3
"""Compare a device's logits with transformers', and its training losses with the CPU's.

    compare_device.py MODEL [--device vulkan] [--steps 20] [other flags for opdock]

The logits are those of each small model in tests/reference, and the figure is the largest difference
as a share of their standard deviation: with the weights widened to f32, as transformers had them, and
as stored, in bf16. The second has no limit, since rounding can change a token's experts. The losses are
MODEL's on prose.txt, with LoRA and with every weight trained. The exit status is 1 if a figure is past
its limit. Needs numpy and safetensors.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from compare_logits import TEXT, output_of
from graphs import Opdock
from numpy.typing import NDArray
from safetensors import deserialize
from safetensors.numpy import save_file

REFERENCES = Path(__file__).parent.parent / "tests/reference/architectures"
LOGITS_LIMIT = 1e-3
# For each rank of LoRA. A GPU rounds trained weights to bf16 in its products.
LOSS_LIMITS = {8: 0.01, 0: 0.03}


def widen(folder: Path, into: Path) -> Path:
    """A copy of the model with f32 weights."""
    copy, tensors = shutil.copytree(folder, into / folder.name), {}
    for name, tensor in deserialize((folder / "model.safetensors").read_bytes()):  # type: ignore[no-untyped-call]
        assert tensor["dtype"] == "BF16", name
        bits = np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16
        tensors[name] = bits.view(np.float32).reshape(tensor["shape"])
    save_file(tensors, copy / "model.safetensors")
    return copy


def logits_difference(opdock: Opdock, folder: Path) -> float:
    reference = json.loads((folder / "logits.json").read_text())
    tokens, expected = ",".join(map(str, reference["tokens"])), np.array(reference["logits"])
    words = ["--tokens", tokens, "--batch", "11", "--kv-type", "f32,f32", *opdock.flags]
    with tempfile.NamedTemporaryFile(suffix=".npy") as file:
        output_of(opdock.program, "logits", "-m", folder, "-o", file.name, *words)
        return float(np.abs(np.load(file.name) - expected).max() / expected.std())


def losses(opdock: Opdock, model: str, steps: int, rank: int) -> NDArray[np.float64]:
    words = ["--steps", str(steps), "--lora-rank", str(rank), "--json", *opdock.flags]
    with tempfile.TemporaryDirectory() as folder:
        text = output_of(opdock.program, "train", "-m", model, "--data", TEXT, "-o", folder, *words)
    return np.array([json.loads(line)["loss"] for line in text.splitlines()], dtype=np.float64)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    Opdock.add_argument(parser)
    parser.add_argument("model")
    parser.add_argument("--device", default="vulkan")
    parser.add_argument("--steps", type=int, default=20)
    args, flags = parser.parse_known_args()
    cpu = Opdock(args.opdock, ["--device", "cpu"])
    device = Opdock(args.opdock, ["--device", args.device, *flags])

    passed = True
    for folder in sorted(REFERENCES.iterdir()):
        with tempfile.TemporaryDirectory() as scratch:
            wide = logits_difference(device, widen(folder, Path(scratch)))
        print(f"{folder.name:10} f32 {wide:.1e}, bf16 {logits_difference(device, folder):.1e}")
        passed &= wide <= LOGITS_LIMIT
    for rank, limit in LOSS_LIMITS.items():
        expected, found = (losses(side, args.model, args.steps, rank) for side in (cpu, device))
        share = np.abs(found / expected - 1).max()
        print(f"losses with {'LoRA' if rank else 'every weight'}: within {share:.2%} of the CPU's")
        passed &= bool(share <= limit)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
