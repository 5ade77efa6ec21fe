#!/usr/bin/env python3
"""Compare opdock's logits with transformers' and llama.cpp's, on tiny models with seeded settings.

    compare_architectures.py [MODEL_TYPE...] [--seeds 5] [--device cpu] [--converter LLAMA_CPP_SOURCE]

transformers saves each model, and gives the logits for that folder. With --converter, llama.cpp's
converter writes it as a GGUF file, and llama.cpp gives the logits for that. The figure is the largest
difference, as a share of the logits' standard deviation. The exit status is 1 if one is past its
limit, or if llama.cpp runs no model of a family. Needs torch and transformers; with --converter,
llama-cpp-python too.
"""

import argparse
import copy
import importlib
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Settings = dict[str, Any]

MODEL_TYPES = [
    *["llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"],
    *["gemma3_text", "gpt_oss", "gpt2"],
]
VOCABULARY, CONTEXT, TOKENS, PROMPT = 101, 256, 24, 19
# llama.cpp takes gelu from a table of f16 values.
LIMITS = {"transformers": 1e-3, "llama.cpp": 1e-2}


def rope(draw: random.Random, kinds: list[str]) -> Settings:
    stretched = {"factor": draw.choice([2.0, 8.0]), "original_max_position_embeddings": 32}
    kind = draw.choice(kinds)
    own = {
        "default": {},
        "linear": {"factor": 4.0},
        "llama3": stretched | {"low_freq_factor": 1.0, "high_freq_factor": draw.choice([2.0, 4.0])},
        "yarn": stretched
        | draw.choice([{}, {"truncate": False}, {"beta_fast": 4.0}, {"attention_factor": 1.3}]),
    }[kind]
    return {"rope_type": kind, "rope_theta": draw.choice([100.0, 1e4, 1e6]), **own}


def layer_types(draw: random.Random, layers: int, kind: str) -> list[str]:
    rest = draw.choices([kind, "full_attention"], k=layers - 2)
    return draw.sample([kind, "full_attention", *rest], layers)


def gpt2_settings(draw: random.Random) -> Settings:
    return {
        "n_layer": draw.randint(1, 3),
        "n_embd": 48,
        "n_head": draw.choice([1, 2, 4]),
        "n_positions": CONTEXT,
        "n_ctx": CONTEXT,
        "activation_function": draw.choice(["gelu_new", "gelu_new", "gelu", "relu"]),
        "scale_attn_by_inverse_layer_idx": draw.random() < 0.3,
        "tie_word_embeddings": draw.random() < 0.7,
    }


def settings_for(model_type: str, draw: random.Random) -> Settings:
    if model_type == "gpt2":
        return gpt2_settings(draw)
    layers, (heads, kv_heads) = draw.randint(2, 4), draw.choice([(2, 1), (4, 4), (4, 2), (6, 2)])
    head_size, window = draw.choice([8, 16, 24, 32, 64]), draw.choice([3, 8])
    experts = {"num_experts": draw.choice([3, 8]), "num_experts_per_tok": draw.randint(1, 3)}
    settings: Settings = {
        "num_hidden_layers": layers,
        "hidden_size": heads * (head_size if model_type == "qwen2" else draw.choice([8, 16])),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "intermediate_size": draw.choice([20, 64]),
        "max_position_embeddings": CONTEXT,
        "rms_norm_eps": draw.choice([1e-6, 1e-2]),
        "tie_word_embeddings": draw.random() < 0.5,
        "attention_bias": draw.random() < 0.3 or model_type == "gpt_oss",
        "rope_parameters": rope(draw, ["default", "linear", "yarn"]),
    }
    if model_type in ("llama", "mistral"):
        settings["rope_parameters"] = rope(draw, ["default", "linear", "yarn", "llama3"])
        settings["mlp_bias"] = draw.random() < 0.3
        settings["hidden_act"] = draw.choice(["silu", "silu", "silu", "gelu"])
        settings["sliding_window"] = draw.choice([None, window])
    if model_type in ("qwen2", "qwen3", "qwen3_moe") and draw.random() < 0.3:
        settings |= {"use_sliding_window": True, "sliding_window": window, "max_window_layers": 1}
    if model_type == "qwen3_moe":
        settings |= experts | {"moe_intermediate_size": 12, "norm_topk_prob": draw.random() < 0.6}
        settings |= draw.choice([{}, {}, {"mlp_only_layers": [0]}, {"decoder_sparse_step": 2}])
    if model_type.startswith("qwen3_5"):
        key_heads, key_size = draw.randint(1, 2), draw.choice([8, 16, 32])
        settings["rope_parameters"] |= {"partial_rotary_factor": draw.choice([0.25, 0.5])}
        settings |= {
            "layer_types": layer_types(draw, layers, "linear_attention"),
            "linear_conv_kernel_dim": draw.choice([2, 4]),
            "linear_num_key_heads": key_heads,
            "linear_num_value_heads": key_heads * draw.randint(1, 3),
            "linear_key_head_dim": key_size,
            "linear_value_head_dim": draw.choice([key_size, key_size, 24]),
        }
    if model_type == "qwen3_5_moe_text":
        settings |= experts | {"moe_intermediate_size": 12, "shared_expert_intermediate_size": 20}
    if model_type in ("gemma3_text", "gpt_oss"):
        settings["sliding_window"] = window
        settings["layer_types"] = layer_types(draw, layers, "sliding_attention")
    if model_type == "gemma3_text":
        kinds = ["default", "linear"]
        settings |= {
            "rope_parameters": {f"{at}_attention": rope(draw, kinds) for at in ("full", "sliding")},
            "query_pre_attn_scalar": draw.choice([head_size, 256]),
            "final_logit_softcapping": draw.choice([None, 3.0]),
        }
    return settings | experts if model_type == "gpt_oss" else settings


def as_released(model_type: str, settings: Settings) -> Settings:
    """llama.cpp runs some families only with the sizes and the order of layers that they ship with."""
    settings |= {} if model_type == "gpt2" else {"rms_norm_eps": 1e-6}
    if model_type.startswith("qwen3_5"):
        sections = {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
        return settings | {
            "head_dim": 256,
            "num_hidden_layers": 4,
            "layer_types": ["linear_attention"] * 3 + ["full_attention"],
            "attention_bias": False,
            "linear_key_head_dim": 32,
            "linear_value_head_dim": 32,
            "linear_conv_kernel_dim": 4,
            "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, **sections},
        }
    if model_type == "gpt_oss":
        yarn = {"factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
        return settings | {
            "tie_word_embeddings": False,
            "head_dim": 64,
            "intermediate_size": settings["hidden_size"],
            "num_hidden_layers": 2,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {"rope_type": "yarn", "rope_theta": 150e3, **yarn},
            "max_position_embeddings": 131072,
        }
    return settings


def save_model(
    model_type: str, settings: Settings, draw: random.Random, folder: Path, tokens: list[int]
) -> Floats:
    """Every parameter is random, gains and biases too. Gives transformers' logits."""
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    settings = copy.deepcopy(settings)
    config = transformers.AutoConfig.for_model(model_type, vocab_size=VOCABULARY, **ids, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for parameter in model.parameters():
        centre = parameter.data if parameter.ndim == 1 else 0
        parameter.data = centre + torch.randn(parameter.shape) * 0.15
    model.save_pretrained(
        folder,
        max_shard_size=draw.choice(["50KB", "1GB"]),
        save_original_format=draw.random() < 0.7,
    )
    with torch.no_grad():
        return np.asarray(model.eval()(torch.tensor([tokens]), use_cache=False).logits[0].numpy())


def convert(folder: Path, draw: random.Random) -> Path:
    """Writes the folder as an f32 GGUF file, with no tokenizer."""
    gguf, conversion = map(importlib.import_module, ("gguf", "conversion"))
    architecture = transformers.AutoConfig.from_pretrained(folder).architectures[0]

    def no_vocabulary(self: Any) -> None:
        self.gguf_writer.add_tokenizer_model("none")
        self.gguf_writer.add_vocab_size(VOCABULARY)

    base = conversion.get_model_class(architecture)
    members = {"model_arch": base.model_arch, "set_vocab": no_vocabulary, "no_mtp": True}
    (folder / "tokenizer.json").write_text(
        f'{{"model": {{"vocab": {[0] * VOCABULARY}}}, "added_tokens": []}}'
    )
    path, fused = folder / "model.gguf", draw.random() < 0.3
    converter = type("Converter", (base,), members)
    fusions = {"fuse_qkv": fused, "fuse_gate_up_exps": fused and "3_5" in architecture}
    converter(folder, gguf.LlamaFileType.ALL_F32, path, eager=True, **fusions).write()
    return path


def llama_cpp_logits(path: Path, tokens: list[int]) -> Floats:
    """In a process of its own, since it aborts on some shapes."""
    script = (
        "import sys, llama_cpp, numpy\n"
        "llm = llama_cpp.Llama(sys.argv[1], n_ctx=32, logits_all=True, type_k=0, type_v=0,"
        " n_threads=1, n_threads_batch=1, verbose=False)\n"
        f"llm.eval({tokens})\n"
        f"sys.stdout.buffer.write(llm.scores[:{len(tokens)}].tobytes())"
    )
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, check=False)
    if done.returncode:
        raise ValueError("llama.cpp does not run it")
    return np.frombuffer(done.stdout, np.float32).reshape(TOKENS, -1)


def difference(opdock: Path, model: Path, flags: str, tokens: list[int], expected: Floats) -> float:
    out = model.with_suffix(".npy")
    line = f"logits {flags} --kv-type f32,f32 --tokens {','.join(map(str, tokens))}".split()
    done = subprocess.run([opdock, *line, "-m", model, "-o", out], capture_output=True, check=False)
    if done.returncode:
        print(done.stderr.decode().strip())
        return np.inf
    return float(np.abs(np.load(out) - expected).max() / expected.std())


def compare(args: argparse.Namespace, model_type: str, seed: int, folder: Path) -> dict[str, bool]:
    """Whether opdock agrees with each peer that runs the model."""
    draw = random.Random(f"{model_type} {seed}")
    torch.manual_seed(seed)
    tokens = draw.choices(range(VOCABULARY), k=TOKENS)
    settings = settings_for(model_type, draw)
    settings = as_released(model_type, settings) if seed % 2 == 0 else settings
    peers = {"transformers": (folder, save_model(model_type, settings, draw, folder, tokens))}
    if args.converter:
        try:
            path = convert(folder, draw)
            peers["llama.cpp"] = (path, llama_cpp_logits(path, tokens))
        except (ValueError, NotImplementedError) as error:
            print(f"{model_type} {seed}: no GGUF file to compare: {error}")
    passed = dict.fromkeys(peers, True)
    for peer, (model, expected) in peers.items():
        for device in args.device:
            flags = [f"--device {device} --batch {batch}" for batch in (PROMPT, 1)]
            worst = np.max([difference(args.opdock, model, way, tokens, expected) for way in flags])
            verdict = "" if worst < LIMITS[peer] else f", past the limit of {LIMITS[peer]}"
            print(
                f"{model_type} {seed} on {device} against {peer}: {worst:.1e}{verdict}", flush=True
            )
            passed[peer] &= not verdict
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model_types", nargs="*", default=MODEL_TYPES)
    parser.add_argument("--opdock", type=Path, default="target/release/opdock")
    parser.add_argument("--device", nargs="+", default=["cpu"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--converter", type=Path, help="a checkout of llama.cpp")
    parser.add_argument("--keep", type=Path, help="leave the models in this folder")
    args = parser.parse_args()

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if args.converter:
        sys.path[:0] = [str(args.converter), str(args.converter / "gguf-py")]
    passed = True
    with tempfile.TemporaryDirectory() as scratch:
        for model_type in args.model_types:
            folder = args.keep or Path(scratch)
            results = [
                compare(args, model_type, seed, folder / f"{model_type}-{seed}")
                for seed in range(args.seeds)
            ]
            passed &= all(all(result.values()) for result in results)
            if args.converter and not any("llama.cpp" in result for result in results):
                print(f"{model_type}: llama.cpp ran none of its models")
                passed = False
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
