#!/usr/bin/env python3
"""Check that peft, transformers and llama.cpp read what opdock saves, and that opdock reads peft's.

    compare_saved.py [MODEL...] [--opdock target/release/opdock] [--peers ~/.cache/opdock-peers]

The models are the tiny ones in tests/reference/architectures, and smollm2. Each has two bases with
the same weights, a folder and a GGUF file, and each base goes through these checks:

    ours     opdock trains an adapter; peft loads it, and gives the logits of `opdock logits --lora`.
    peft's   peft makes a random adapter (rslora, some modules only, the output among them, one with
             a rank and an alpha of its own); `--lora` gives peft's logits.
    export   opdock merges each adapter as f32; opdock and llama.cpp give the logits of `--lora`.
    whole    opdock trains every weight; transformers opens the folder with no tensor missing, gives
             the logits of `-m`, and gives the held-out loss that the training ended on.
    text     For smollm2, llama.cpp tokenizes with the exported file, and transformers with the
             trained folder, as transformers does with the original.

A figure is the largest difference, as a share of the logits' standard deviation, or of the loss. An
adapter must move the logits by ten times the widest limit, so that no check passes by ignoring it.
The exit status is 1 if a check fails. Needs torch, transformers and peft, and in --peers the parts
`llama` and `models` of setup-peers.sh.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

Floats = NDArray[np.float32]

TINY = Path(__file__).parent.parent / "tests/reference/architectures"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = [1, 17, 5, 29, 5, 11, 2, 23, 8, 31, 14, 3, 20]
TEXT = "<|im_start|>user\nIt's 1234  naïve cafés,\n\n\t中文 🙂!<|im_end|>"
# llama.cpp takes gelu from a table of f16 values.
LIMIT, LLAMA_CPP_LIMIT = 1e-3, 1e-2
# What opdock must refuse to export, by name.
BEYOND_GGUF = {"mistral": "sliding window"}

LLAMA_CPP = """
import json, sys, llama_cpp, numpy
path, tokens, text, out = sys.argv[1:]
llm = llama_cpp.Llama(path, n_ctx=32, logits_all=True, type_k=0, type_v=0, n_threads=1,
                      n_threads_batch=1, verbose=False)
llm.eval(json.loads(tokens))
numpy.save(out, llm.scores[: llm.n_tokens])
print(llm.tokenize(text.encode(), special=True) if text else [])
"""


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        raise ValueError("".join(done.stderr.strip().splitlines()[-1:]) or "it crashed")
    return done.stdout


def load(folder: Path, **options: Any) -> Any:
    model, notes = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    if any(notes.values()):
        raise ValueError(f"transformers reports {notes}")
    return model.eval()


def torch_logits(model: Any) -> Floats:
    with torch.no_grad():
        return np.asarray(model(torch.tensor([TOKENS]), use_cache=False).logits[0].numpy())


def difference(found: Floats, expected: Floats) -> float:
    return float(np.abs(found - expected).max() / expected.std())


def make_peft_adapter(folder: Path, out: Path) -> Floats:
    """Gives peft's logits."""
    torch.manual_seed(1)
    model = load(folder, dtype=torch.float32)
    wanted = {"q_proj", "down_proj", "in_proj_qkv", "out_proj", "c_attn", "lm_head"}
    present = {name.rpartition(".")[2] for name, _ in model.named_modules()}
    config = peft.LoraConfig(
        r=4,
        lora_alpha=3,
        use_rslora=True,
        target_modules=sorted(wanted & present),
        rank_pattern={"lm_head": 2},
        alpha_pattern={"lm_head": 5},
    )
    model = peft.get_peft_model(model, config).eval()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.05)
    model.save_pretrained(out)
    return torch_logits(model)


@dataclass
class Checks:
    """The checks of one base. Each records its figures, with their limits."""

    args: argparse.Namespace
    name: str
    folder: Path
    base: Path
    scratch: Path
    passed: bool = True

    def attempt(self, title: str, check: Callable[[], dict[str, float]]) -> None:
        try:
            figures = check()
            limits = {peer: LLAMA_CPP_LIMIT if peer == "llama.cpp" else LIMIT for peer in figures}
            passed = all(figure < limits[peer] for peer, figure in figures.items())
            text = ", ".join(f"{peer} {figure:.1e}" for peer, figure in figures.items())
        except (ValueError, OSError, RuntimeError) as error:
            text = str(error)
            passed = "export" in title and BEYOND_GGUF.get(self.name, "\0") in text
        kind = "folder" if self.base.is_dir() else "GGUF"
        print(f"{self.name}, {kind}, {title}: {text}{'' if passed else ' FAILED'}", flush=True)
        self.passed &= passed

    def opdock(self, line: str, *more: object) -> str:
        return run(self.args.opdock, *line.split(), *more, "--device", "cpu")

    def logits(self, model: Path, *flags: object) -> Floats:
        out = self.scratch / "logits.npy"
        self.opdock("logits --kv-type f32 --tokens", TOKENS, "-m", model, "-o", out, *flags)
        return np.asarray(np.load(out))

    def adapted(self, adapter: Path) -> Floats:
        logits = self.logits(self.base, "--lora", adapter)
        if not difference(logits, self.logits(self.base)) > 10 * LLAMA_CPP_LIMIT:
            raise ValueError("the adapter hardly moves the logits")
        return logits

    def train(self, out: Path, flags: str) -> float:
        """Gives the last held-out loss."""
        data = self.scratch / "data.jsonl"
        data.write_text(json.dumps({"tokens": TOKENS}) + "\n")
        line = f"train --json --steps 2 --batch 1 --seq 16 --decay none {flags}"
        files = ["-m", self.base, "--data", data, "--holdout-data", data, "-o", out]
        return float(json.loads(self.opdock(line, *files).splitlines()[-1])["holdout_loss"])

    def tokenized(self, found: list[int]) -> float:
        return float(found != transformers.AutoTokenizer.from_pretrained(self.folder).encode(TEXT))

    def ours(self, adapter: Path) -> dict[str, float]:
        self.train(adapter, f"--lr {1e-3 if self.name == 'smollm2' else 1e-2}")
        model = peft.PeftModel.from_pretrained(load(self.folder, dtype=torch.float32), adapter)
        return {"peft": difference(self.adapted(adapter), torch_logits(model))}

    def theirs(self, adapter: Path) -> dict[str, float]:
        expected = make_peft_adapter(self.folder, adapter)
        return {"peft": difference(self.adapted(adapter), expected)}

    def export(self, adapter: Path) -> dict[str, float]:
        merged, out = self.scratch / "merged.gguf", self.scratch / "llama.npy"
        self.opdock("export --type f32 -m", self.base, "--lora", adapter, "-o", merged)
        expected, text = self.adapted(adapter), TEXT if self.name == "smollm2" else ""
        ids = run(self.args.peers / "py/bin/python", "-c", LLAMA_CPP, merged, TOKENS, text, out)
        figures = {
            "opdock": difference(self.logits(merged), expected),
            "llama.cpp": difference(np.load(out), expected),
        }
        return figures | ({"text": self.tokenized(json.loads(ids))} if text else {})

    def whole(self) -> dict[str, float]:
        out = self.scratch / "whole"
        loss = self.train(out, f"--lora-rank 0 --lr {1e-5 if self.name == 'smollm2' else 1e-3}")
        logits = torch_logits(load(out))
        found = torch.nn.functional.cross_entropy(
            torch.tensor(logits[:-1]), torch.tensor(TOKENS[1:])
        )
        figures = {
            "transformers": difference(self.logits(out), logits),
            "loss": abs(float(found) / loss - 1),
        }
        if self.name == "smollm2":
            tokenizer = transformers.AutoTokenizer.from_pretrained(out)
            figures["text"] = self.tokenized(tokenizer.encode(TEXT))
        return figures

    def run_all(self) -> bool:
        for title, make in [("ours", self.ours), ("peft's", self.theirs)]:
            adapter = self.scratch / make.__name__
            self.attempt(title, partial(make, adapter))
            self.attempt(f"export of {title}", partial(self.export, adapter))
        self.attempt("whole", self.whole)
        return self.passed


def bases(name: str, peers: Path) -> list[Path]:
    """The folder, and then the GGUF file if there is one."""
    if name != "smollm2":
        return [TINY / name, *(TINY / name).glob("*.gguf")]
    files = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    folder = [Path(hf_hub_download(SMOLLM2, file)).parent for file in files][0]
    return [folder, peers / "models/smollm2-135m-f16.gguf"]


def main() -> int:
    names = [*sorted(folder.name for folder in TINY.iterdir()), "smollm2"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=names)
    parser.add_argument("--opdock", type=Path, default="target/release/opdock")
    parser.add_argument("--peers", type=Path, default=Path.home() / ".cache/opdock-peers")
    args = parser.parse_args()

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    passed = True
    for name in args.models:
        paths = bases(name, args.peers)
        for base in paths:
            with tempfile.TemporaryDirectory() as scratch:
                passed &= Checks(args, name, paths[0], base, Path(scratch)).run_all()
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
