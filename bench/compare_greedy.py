#!/usr/bin/env python3
"""Compare opdock's greedy text with transformers', in f32, for released models.

    compare_greedy.py [ORG/NAME...] [--device cpu] [--tokens 32]

A model with a chat template is prompted through it. The exit status is 1 if a prompt's ids, the
generated ids or the text differ. Needs torch and transformers.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-360M-Instruct"]
PROMPTS = [
    "What is the capital of France?",
    "def fibonacci(n):\n    ",
    "Écris une phrase sur le café, 日本語 too 🙂",
    "The three laws of thermodynamics are",
]


def expected_reply(model: Any, tokenizer: Any, prompt: str, count: int) -> dict[str, object]:
    if tokenizer.chat_template:
        message = {"role": "user", "content": prompt}
        ids = tokenizer.apply_chat_template([message], add_generation_prompt=True)["input_ids"]
    else:
        ids = tokenizer.encode(prompt)
    whole = model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)
    new = whole[0, len(ids) :].tolist()
    text = tokenizer.decode(new, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    return {"prompt_ids": ids, "generated_ids": new, "text": text}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--opdock", type=Path, default="target/release/opdock")
    parser.add_argument("--device", nargs="+", default=["cpu"])
    parser.add_argument("--tokens", type=int, default=32)
    args = parser.parse_args()

    transformers.logging.set_verbosity_error()
    failed = False
    for name in args.models:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        for prompt in PROMPTS:
            expected = expected_reply(model, tokenizer, prompt, args.tokens)
            for device in args.device:
                line = f"run -m {name} -n {args.tokens} --device {device} --json".split()
                done = subprocess.run([args.opdock, *line, prompt], capture_output=True, check=True)
                found = json.loads(done.stdout)
                wrong = {key: (found[key], at) for key, at in expected.items() if found[key] != at}
                verdict = wrong or f"the same {len(found['generated_ids'])} tokens"
                print(f"{name} on {device}, {prompt!r}: {verdict}", flush=True)
                failed |= bool(wrong)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
