#!/usr/bin/env python3
"""Compare opdock's token ids with llama.cpp's on seeded strings, for each kind of GGUF tokenizer.

    compare_tokenizers.py MODEL.gguf... [--strings 10000] [--recast]

A file may hold only a vocabulary. With --recast, a byte-level vocabulary is also tried under each
pre-tokenizer, and as a SentencePiece one. The exit status is 1 if any string differs. Needs numpy,
gguf and llama-cpp-python.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

PRE_TOKENIZERS = """default gpt-2 smollm llama-bpe smaug-bpe qwen2 qwen35 gpt-4o tekken falcon
    deepseek-coder deepseek-v3""".split()
PIECES = [
    *["the", "The", "HTTPServer", "don", "'s", "'LL", " ", " ", "   ", "\n", "\r\n\t", "\u00a0"],
    *["é", "naïve", "Ärger", "привет", "日本語", "ひらがな", "한국어", "हिन्दी", "🙂", "👩‍💻", "。"],
    *["1", "20481", "²٣", " " * 17, "\n\n\n", "aaaaa", "=====", "`"],
    *["fn f(x)", "->{};", "a_b", "/", "...", "$5", "#include <x>"],
]


def add_sentence_piece(out: gguf.GGUFWriter, tokens: list[str]) -> int:
    """The byte-level tokens that are whole text become pieces; an earlier one scores higher."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    byte_of = {chr(b): b for b in visible} | {chr(256 + n): b for n, b in enumerate(hidden)}
    texts = (bytes(byte_of[c] for c in token).decode(errors="replace") for token in tokens)
    pieces = [text.replace(" ", "▁") for text in texts if "\ufffd" not in text and "<" not in text]
    # As in any trained vocabulary, each character of a piece is a piece too.
    pieces += sorted(set("".join(pieces)) - set(pieces))
    fixed = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    out.add_tokenizer_model("llama")
    out.add_token_list(fixed + pieces)
    out.add_token_scores([0.0] * len(fixed) + [-float(rank) for rank in range(len(pieces))])
    out.add_token_types([2, 3, 3] + [6] * 256 + [1] * len(pieces))
    return len(fixed) + len(pieces)


def write_model(path: Path, source: gguf.GGUFReader, kind: str | None) -> None:
    """The smallest Llama that carries the vocabulary: as it is, or recast as this kind."""
    fields = {key: at for key, at in source.fields.items() if key.startswith("tokenizer.ggml.")}
    tokens = fields["tokenizer.ggml.tokens"].contents()
    out = gguf.GGUFWriter(path, "llama")
    for key in ("block_count", "attention.head_count"):
        out.add_uint32(f"llama.{key}", 1)
    out.add_embedding_length(2)
    out.add_context_length(1 << 24)
    out.add_add_bos_token(False)
    fields.pop("tokenizer.ggml.add_bos_token", None)
    if kind == "sentencepiece":
        size = add_sentence_piece(out, tokens)
    else:
        size = len(tokens)
        if kind:
            fields.pop("tokenizer.ggml.pre", None)
            out.add_tokenizer_pre(kind)
        for key, field in fields.items():
            out.add_key_value(key, field.contents(), *field.types)
    shapes: dict[str, tuple[int, ...]] = {"token_embd": (size, 2), "output_norm": (2,)}
    shapes |= {f"blk.0.{part}_norm": (2,) for part in ("attn", "ffn")}
    shapes |= {f"blk.0.attn_{part}": (2, 2) for part in ("q", "k", "v", "output")}
    shapes |= {f"blk.0.ffn_{part}": (2, 2) for part in ("gate", "up", "down")}
    for name, shape in shapes.items():
        out.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def differences(opdock: Path, model: Path, strings: list[str]) -> list[str]:
    """The end token parts the strings, so that one run of opdock tokenizes them all."""
    peer = llama_cpp.Llama(str(model), vocab_only=True, verbose=False)
    line = [str(opdock), "run", "-m", str(model), "--raw", "-n", "0", "--json", "--device", "cpu"]
    end = peer.detokenize([peer.token_eos()], special=True)
    text = b"".join(string.encode() + end for string in strings)
    done = subprocess.run(line, input=text, capture_output=True, check=False)
    if done.returncode:
        sys.exit(done.stderr.decode())
    ids = json.loads(done.stdout)
    ours = np.array(ids["prompt_ids"])
    parts = np.split(ours, np.flatnonzero(ours == ours[-1])[:-1] + 1)
    return [
        string
        for string, part in zip(strings, parts, strict=True)
        if part[:-1].tolist() != peer.tokenize(string.encode(), add_bos=False)
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--recast", action="store_true")
    parser.add_argument("--opdock", type=Path, default="target/release/opdock")
    parser.add_argument("--strings", type=int, default=10_000)
    args = parser.parse_args()

    draw = random.Random(1)
    strings = ["".join(draw.choices(PIECES, k=draw.randint(1, 12))) for _ in range(args.strings)]
    failed = False
    for model in args.models:
        source = gguf.GGUFReader(model)
        for kind in [None, "sentencepiece", *PRE_TOKENIZERS] if args.recast else [None]:
            with tempfile.TemporaryDirectory() as folder:
                write_model(Path(folder) / "model.gguf", source, kind)
                wrong = differences(args.opdock, Path(folder) / "model.gguf", strings)
            shortest = map(repr, sorted(wrong, key=len)[:3])
            print(f"{kind or model.name}: {len(wrong)} of {len(strings)} differ", *shortest)
            failed |= bool(wrong)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
