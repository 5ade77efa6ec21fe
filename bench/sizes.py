#!/usr/bin/env python3
"""Measure what reading a file costs: at a usual size, at ten times that, and past a limit.

    sizes.py [--opdock PATH] [--rounds 3] [WORD ...]

It runs the cases whose titles hold a WORD, or all. Time is the processor's, and memory is the peak
resident size; each is the least of the rounds. Growth is the ratio of the costs beyond those of a
tiny file, so 10 is linear. The status is 1 if a growth passes 20, or a refusal takes a second or
100 MB. Needs only Python.
"""

import argparse
import itertools
import json
import os
import shutil
import string
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
TINY = ROOT / "tests/reference/architectures/llama3"
MIB = 1 << 20
WIDTH = 8
WORST_GROWTH = 20
# Smaller costs are noise, and count as these.
FLOOR = (0.03, 2.0)

# Writes files of a size into the current folder, and gives the command that reads them.
Case = Callable[[int], str]
Shapes = dict[str, list[int]]


def text(value: str) -> bytes:
    return struct.pack("<Q", len(value.encode())) + value.encode()


def gguf_value(value: Any) -> tuple[int, bytes]:
    if isinstance(value, str):
        return 8, text(value)
    if isinstance(value, list):
        head = struct.pack("<IQ", gguf_value(value[0])[0], len(value))
        return 9, head + b"".join(gguf_value(item)[1] for item in value)
    return 4, struct.pack("<I", value)


def write_gguf(keys: dict[str, Any], shapes: Shapes) -> None:
    """Tensors of zeros, which all lie in the same place."""
    with open("m.gguf", "wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQ", 3, len(shapes), len(keys)))
        for key, (kind, value) in zip(keys, map(gguf_value, keys.values()), strict=True):
            file.write(text(key) + struct.pack("<I", kind) + value)
        for name, shape in shapes.items():
            file.write(
                text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], 0, 0)
            )
        file.truncate(file.tell() + 32 + 4 * max(shape[0] * WIDTH for shape in shapes.values()))


def write_llama(layers: int = 1, vocabulary: int = 64, **tokenizer: Any) -> None:
    sizes = {"block_count": layers, "embedding_length": WIDTH, "attention.head_count": 1}
    keys = {"general.architecture": "llama"} | {f"llama.{key}": n for key, n in sizes.items()}
    shapes = {"token_embd.weight": [vocabulary, WIDTH], "output_norm.weight": [WIDTH]}
    parts = "attn_norm attn_q attn_k attn_v attn_output ffn_norm ffn_gate ffn_up ffn_down"
    for layer, part in itertools.product(range(layers), parts.split()):
        shapes[f"blk.{layer}.{part}.weight"] = [WIDTH] * (1 if "norm" in part else 2)
    write_gguf(keys | {f"tokenizer.ggml.{key}": x for key, x in tokenizer.items()}, shapes)


def write_safetensors(path: str, shapes: Shapes, notes: dict[str, str] | None = None) -> None:
    table: dict[str, Any] = {"__metadata__": notes or {}}
    end = 0
    for name, (rows, columns) in shapes.items():
        start, end = end, end + 4 * rows * columns
        table[name] = {"dtype": "F32", "shape": [rows, columns], "data_offsets": [start, end]}
    Path(path).write_bytes(text(json.dumps(table)) + bytes(end))


def write_json(path: str, value: Any) -> None:
    Path(path).write_bytes(json.dumps(value, ensure_ascii=False).encode())


def copy_tiny(*names: str) -> None:
    for name in names or ("config.json", "model.safetensors"):
        shutil.copy(TINY / name, name)


def words(count: int) -> list[str]:
    """Words of up to three letters, so that a larger vocabulary has no more work in a token."""
    others = range(round(count ** (1 / 3)) - 25)
    letters = [*string.ascii_lowercase, *(chr(0x100 + index) for index in others)]
    every = (word for length in (1, 2, 3) for word in itertools.product(letters, repeat=length))
    return list(map("".join, itertools.islice(every, count + 26)))


def merges(tokens: Iterable[str]) -> list[str]:
    return [f"{token[:-1]} {token[-1]}" for token in tokens if len(token) > 1]


def gguf_layers(count: int) -> str:
    write_llama(layers=count)
    return "inspect -m m.gguf"


def gguf_tensors(count: int) -> str:
    write_gguf({}, {f"t{index}": [1] for index in range(count)})
    return "inspect -m m.gguf"


def gguf_keys(count: int) -> str:
    write_gguf({f"k{index}": [1] * 256 for index in range(count)}, {"t": [1]})
    return "inspect -m m.gguf"


def gguf_byte_level(count: int) -> str:
    tokens = words(count)
    write_llama(1, len(tokens), model="gpt2", tokens=tokens, merges=merges(tokens))
    return "run -n 1 -m m.gguf abc"


def gguf_sentence_piece(count: int) -> str:
    tokens = words(count)
    write_llama(1, len(tokens), model="llama", tokens=tokens)
    return "run -n 1 -m m.gguf abc"


def gguf_special_tokens(count: int) -> str:
    tokens = words(0) + [f"<unused{index}>" for index in range(count)]
    write_llama(1, len(tokens), model="llama", tokens=tokens, token_type=[1] * 26 + [3] * count)
    return "run -n 1 -m m.gguf abc"


def gguf_header(count: int) -> str:
    write_gguf({"k": ["x" * 56] * (count // 64)}, {"t": [1]})
    return "inspect -m m.gguf"


def safetensors_tensors(count: int) -> str:
    copy_tiny("config.json")
    write_safetensors("model.safetensors", {f"t{index}": [1, 1] for index in range(count)})
    return "inspect -m ."


def shards(count: int) -> str:
    copy_tiny("config.json")
    for index in range(count):
        write_safetensors(f"{index}.safetensors", {f"t{index}.{n}": [1, 1] for n in range(100)})
    names = {f"t{index}.{n}": f"{index}.safetensors" for index in range(count) for n in range(100)}
    write_json("model.safetensors.index.json", {"weight_map": names})
    return "inspect -m ."


def config_values(count: int) -> str:
    copy_tiny()
    labels = {"id2label": {str(index): "label" for index in range(count)}}
    write_json("config.json", json.loads((TINY / "config.json").read_text()) | labels)
    return "inspect -m ."


def tokenizer_json(count: int) -> str:
    copy_tiny()
    tokens = words(count)
    vocabulary = {token: index for index, token in enumerate(tokens)}
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges(tokens)}
    write_json("tokenizer.json", {"version": "1.0", "added_tokens": [], "model": model})
    return "run -n 1 -m . a"


def template(source: str) -> Case:
    def case(_: int) -> str:
        Path("chat_template.jinja").write_text(source)
        return tokenizer_json(1)

    return case


def write_graph(inputs: Iterable[str], nodes: list[tuple[str, str]], outputs: list[str]) -> str:
    graph = {
        "inputs": {name: {"dtype": "i32", "shape": [4]} for name in inputs},
        "nodes": [{"name": name, "op": "cont", "inputs": [source]} for name, source in nodes],
        "outputs": outputs,
    }
    write_json("g.json", graph)
    return "exec g.json"


def graph_chain(count: int) -> str:
    nodes = [(f"n{index + 1}", f"n{index}") for index in reversed(range(count))]
    return write_graph(["n0"], nodes, [f"n{count}"])


def graph_ports(count: int) -> str:
    nodes = [(f"y{index}", f"x{index}") for index in range(count)]
    return write_graph([x for _, x in nodes], nodes, [y for y, _ in nodes])


def adapter(count: int) -> str:
    write_llama(layers=count)
    shapes: Shapes = {}
    for layer, part in itertools.product(range(count), "qkvo"):
        module = f"base_model.model.model.layers.{layer}.self_attn.{part}_proj"
        shapes |= {f"{module}.lora_A.weight": [2, WIDTH], f"{module}.lora_B.weight": [WIDTH, 2]}
    write_safetensors("adapter_model.safetensors", shapes)
    write_json("adapter_config.json", {"lora_alpha": 4})
    return "export -m m.gguf --lora . -o out.gguf"


def train(data: str) -> str:
    tokens = words(1)
    write_llama(1, 64, model="gpt2", tokens=tokens, merges=merges(tokens))
    Path("data").write_text(data)
    return "train -m m.gguf --data data -o out --steps 1 --seq 16 --holdout 0"


def records(count: int) -> str:
    return train((json.dumps({"tokens": list(range(64))}) + "\n") * count)


def prose(count: int) -> str:
    return train("the quick brown fox jumps over the lazy dog again\n" * count)


def sparse(name: str, size: int, command: str) -> str:
    with open(name, "r+b") as file:
        file.truncate(size)
    return command


def checkpoint_header(size: int) -> str:
    command = records(4)
    os.mkdir("out")
    Path("out/checkpoint.safetensors").write_bytes(struct.pack("<Q", size))
    return sparse("out/checkpoint.safetensors", 8 + size, command + " --resume")


def nesting(depth: int) -> str:
    Path("g.json").write_text('{"comment": "' + "x" * (60 * MIB) + '", "nodes": ' + "[" * depth)
    return "exec g.json"


DOUBLING = (
    "{% set n = namespace(a='x') %}{% for i in range(99) %}{% set n.a = n.a ~ n.a %}{% endfor %}"
)
SPINNING = "{% for i in range(9999) %}{% for j in range(9999) %}{% endfor %}{% endfor %}"
COPYING = "{% for i in range(9999) %}{% set a = range(9999) | list %}{% endfor %}"

GROWING: dict[str, tuple[Case, int]] = {
    "GGUF layers, planned": (gguf_layers, 80),
    "GGUF tensors": (gguf_tensors, 2000),
    "GGUF keys, of 256 numbers each": (gguf_keys, 100),
    "GGUF tokens, byte-level": (gguf_byte_level, 150_000),
    "GGUF tokens, SentencePiece": (gguf_sentence_piece, 150_000),
    "GGUF special tokens": (gguf_special_tokens, 6000),
    "safetensors tensors": (safetensors_tensors, 5000),
    "shards, of 100 tensors each": (shards, 100),
    "config.json values": (config_values, 20_000),
    "tokenizer.json tokens": (tokenizer_json, 150_000),
    "graph nodes in a chain, run": (graph_chain, 5000),
    "graph inputs and outputs, run": (graph_ports, 5000),
    "adapter layers, merged": (adapter, 80),
    "training records, of 64 tokens": (records, 10_000),
    "training text, lines": (prose, 20_000),
}
REFUSED: dict[str, tuple[Case, int]] = {
    "GGUF, 5,000 keys": (gguf_keys, 5000),
    "GGUF, 300,000 tensors": (gguf_tensors, 300_000),
    "GGUF, a header of 80 MiB": (gguf_header, 80 * MIB),
    "safetensors, 200,000 tensors in a file": (safetensors_tensors, 200_000),
    "1,100 shards": (shards, 1100),
    "config.json, 600,000 values": (config_values, 600_000),
    "tokenizer.json of 1 GiB": (lambda n: sparse("tokenizer.json", n, tokenizer_json(1)), 1 << 30),
    "a graph of 500,000 nodes": (graph_chain, 500_000),
    "a graph file of 60 MiB that ends 1,000 deep": (nesting, 1000),
    "a checkpoint with a header of 90 MiB": (checkpoint_header, 90 * MIB),
    "training data of 5 GiB": (lambda n: sparse("data", n, prose(1)), 5 << 30),
    "a template that doubles a string": (template(DOUBLING), 0),
    "a template that loops": (template(SPINNING), 0),
    "a template that copies lists": (template(COPYING), 0),
}

# A child starts with its parent's peak memory, so a small process starts the command.
LAUNCHER = """
import os, sys
status, used = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[1:]
code = os.waitstatus_to_exitcode(status)
print(code, used.ru_utime + used.ru_stime, used.ru_maxrss / 1e3, file=sys.stderr)
"""


def cost(args: argparse.Namespace, case: Case, size: int, status: int) -> tuple[float, float]:
    """Seconds and megabytes of a command that must end with `status`."""
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        command = [args.opdock, *case(size).split(), "--device", "cpu", "--threads", "1"]
        rounds = []
        for _ in range(args.rounds):
            if status == 0:
                shutil.rmtree("out", ignore_errors=True)
            launch = [sys.executable, "-S", "-c", LAUNCHER, *command]
            notes = subprocess.run(launch, capture_output=True, text=True, check=True).stderr
            *said, last = notes.splitlines()
            ended, seconds, megabytes = map(float, last.split())
            is_limit = any(word in notes for word in ("limit", "more than", "too "))
            if ended != status or (status != 0 and not is_limit):
                sys.exit(f"{command} ended with {ended}: {said}")
            rounds.append((seconds, megabytes))
        os.chdir(ROOT)
    return min(seconds for seconds, _ in rounds), min(megabytes for _, megabytes in rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument(
        "--opdock", type=os.path.abspath, default=str(ROOT / "target/release/opdock")
    )
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    def chosen(cases: dict[str, tuple[Case, int]]) -> list[tuple[str, tuple[Case, int]]]:
        return [case for case in cases.items() if any(word in case[0] for word in args.words)]

    holds = True
    print("| what grows | usual | s | MB | ten times: s | MB | growth of time | of memory |")
    print("|---" * 8 + "|")
    for title, (case, size) in chosen(GROWING):
        least, usual, tenfold = (cost(args, case, n, 0) for n in (1, size, 10 * size))
        time, memory = (
            max(large - base, 0) / max(small - base, floor)
            for base, small, large, floor in zip(least, usual, tenfold, FLOOR, strict=True)
        )
        figures = " | ".join(f"{s:.2f} | {mb:.0f}" for s, mb in (usual, tenfold))
        print(f"| {title} | {size:,} | {figures} | {time:.0f} | {memory:.0f} |", flush=True)
        holds &= max(time, memory) <= WORST_GROWTH
    print("\n| refused | s | MB |\n|---|---|---|")
    for title, (case, size) in chosen(REFUSED):
        seconds, megabytes = cost(args, case, size, 1)
        print(f"| {title} | {seconds:.2f} | {megabytes:.0f} |", flush=True)
        holds &= seconds < 1 and megabytes < 100
    sys.exit(0 if holds else 1)


if __name__ == "__main__":
    main()
