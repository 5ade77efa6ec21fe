#!/usr/bin/env python3
"""Measure how far opdock's next-token distributions are from an f32 run of the same weights.

    accuracy.py smollm2-135m-q4_0.gguf ... [--device cpu] [--batch 1 7 512] [--llama-cpp]
                [other flags for opdock]

The reference is the NumPy Llama below, over the weights as the gguf package dequantises them. The
figure is the mean KL divergence over the first 512 tokens of a text. The exit status is 1 if a
SmolLM2-135M file is past its limit. Needs numpy and gguf.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

HERE = Path(__file__).parent
# For the quantised files, 1.5 times what llama.cpp scores on 512 tokens of text.
LIMITS = {
    "smollm2-135m-f16": 1e-4,
    "smollm2-135m-q8_0": 0.0042,
    "smollm2-135m-q4_0": 0.00435,
    "smollm2-135m-q4_k_m": 0.0069,
}


def reference_logits(path: Path, tokens: list[int]) -> Floats:
    file = gguf.GGUFReader(path)
    tensors = {tensor.name: tensor for tensor in file.tensors}

    def setting(key: str) -> float:
        return float(file.fields[f"llama.{key}"].contents())

    def weight(name: str) -> Floats:
        tensor = tensors[f"{name}.weight"]
        return np.asarray(gguf.dequantize(tensor.data, tensor.tensor_type), np.float32)

    def norm(x: Floats, name: str) -> Floats:
        square = (x * x).mean(-1, keepdims=True) + setting("attention.layer_norm_rms_epsilon")
        return np.asarray(x / np.sqrt(square) * weight(name), np.float32)

    count, size = len(tokens), int(setting("rope.dimension_count"))
    angles = np.outer(
        np.arange(count), setting("rope.freq_base") ** (-np.arange(0, size, 2) / size)
    )
    turns = np.exp(1j * angles).astype(np.complex64)[:, None]
    future = np.triu(np.full((count, count), -np.inf, np.float32), 1)

    def heads(x: Floats, name: str, rotate: bool) -> Floats:
        """[query heads, tokens, size], a shared head repeated. Adjacent values are a complex number."""
        split = (x @ weight(name).T).reshape(count, -1, size)
        split = (split.view(np.complex64) * turns).view(np.float32) if rotate else split
        return split.repeat(int(setting("attention.head_count")) // split.shape[1], 1).swapaxes(
            0, 1
        )

    x = weight("token_embd")[tokens]
    for layer in (f"blk.{index}" for index in range(int(setting("block_count")))):
        h = norm(x, f"{layer}.attn_norm")
        q, k, v = (heads(h, f"{layer}.attn_{part}", part != "v") for part in "qkv")
        scores = q @ k.swapaxes(1, 2) * size**-0.5 + future
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = (shares / shares.sum(-1, keepdims=True)) @ v
        x = x + mixed.swapaxes(0, 1).reshape(count, -1) @ weight(f"{layer}.attn_output").T

        h = norm(x, f"{layer}.ffn_norm")
        gate, up = h @ weight(f"{layer}.ffn_gate").T, h @ weight(f"{layer}.ffn_up").T
        x = x + (gate * (1 + np.tanh(gate / 2)) / 2 * up) @ weight(f"{layer}.ffn_down").T
    return (
        norm(x, "output_norm") @ weight("output" if "output.weight" in tensors else "token_embd").T
    )


def mean_kl(reference: Floats, found: Floats) -> float:
    def log_softmax(logits: Floats) -> NDArray[np.float64]:
        shifted = logits.astype(np.float64) - logits.max()
        return np.asarray(shifted - np.log(np.exp(shifted).sum()))

    pairs = ((log_softmax(p), log_softmax(q)) for p, q in zip(reference, found, strict=True))
    return float(np.mean([np.exp(p) @ (p - q) for p, q in pairs]))


def opdock(args: argparse.Namespace, *words: object) -> str:
    line = [str(word) for word in (args.opdock, *words)]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def opdock_logits(
    args: argparse.Namespace, model: Path, tokens: list[int], device: str, batch: int
) -> Floats:
    with tempfile.TemporaryDirectory() as folder:
        out, ids = Path(folder) / "logits.npy", ",".join(map(str, tokens))
        opdock(
            args,
            "logits",
            "-m",
            model,
            "--device",
            device,
            "--batch",
            batch,
            "--tokens",
            ids,
            "-o",
            out,
            *args.flags,
        )
        return np.asarray(np.load(out))


def llama_cpp_logits(model: Path, tokens: list[int]) -> Floats:
    import llama_cpp

    llm = llama_cpp.Llama(str(model), n_ctx=len(tokens), logits_all=True, verbose=False)
    llm.eval(tokens)
    return np.asarray(llm.scores[: len(tokens)])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--opdock", type=Path, default=HERE.parent / "target/release/opdock")
    parser.add_argument("--device", nargs="+", default=["cpu"])
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 7, 512])
    parser.add_argument("--text", type=Path, default=HERE / "prose.txt")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--llama-cpp", action="store_true", help="score llama.cpp on the same text")
    args, flags = parser.parse_known_args()
    args.flags = flags

    failed = False
    for model in args.models:
        run = ["run", "-m", model, "--device", "cpu", "--raw", "-n", 0, "--json"]
        reply = opdock(args, *run, "--", args.text.read_text("utf-8"))
        tokens = json.loads(reply)["prompt_ids"][: args.tokens]
        reference = reference_logits(model, tokens)
        if args.llama_cpp:
            print(
                f"{model.stem} llama.cpp: {mean_kl(reference, llama_cpp_logits(model, tokens)):.2e}"
            )
        limit = LIMITS.get(model.stem, np.inf)
        for device in args.device:
            for batch in args.batch:
                kl = mean_kl(reference, opdock_logits(args, model, tokens, device, batch))
                verdict = "" if kl <= limit else f", past the limit of {limit}"
                print(f"{model.stem} {device} batch {batch}: {kl:.2e}{verdict}", flush=True)
                failed |= bool(verdict)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
