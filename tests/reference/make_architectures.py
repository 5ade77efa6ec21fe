#!/usr/bin/env python3
"""Make the tiny seeded models in tests/reference/architectures, with transformers' logits for each.

    make_architectures.py [NAME...]

Each folder holds what `save_pretrained` writes, the same weights as model.gguf, and logits.json.
Needs torch, transformers, and a gguf package that knows Qwen3.5.
"""

import json
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

Keys = dict[str, int | float | str]
Tensors = dict[str, torch.Tensor]

FOLDER = Path(__file__).parent / "architectures"
TOKENS = [1, 17, 5, 29, 5, 11, 2, 23, 8, 31, 14, 3, 20]
LAYERS, WIDTH, HEADS, KV_HEADS, HEAD_SIZE, HIDDEN, VOCABULARY, CONTEXT = 2, 32, 4, 2, 16, 24, 32, 64
SIZES = {
    "num_hidden_layers": LAYERS,
    "hidden_size": WIDTH,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_SIZE,
    "intermediate_size": HIDDEN,
    "max_position_embeddings": CONTEXT,
    "rms_norm_eps": 1e-5,
}
YARN_KEYS: Keys = {
    "rope.freq_base": 100.0,
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 4.0,
    "rope.scaling.original_context_length": 16,
}
DELTA_NETS = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": KV_HEADS,
    "linear_num_value_heads": HEADS,
    "linear_key_head_dim": HEAD_SIZE,
    "linear_value_head_dim": HEAD_SIZE,
}
DELTA_NET_KEYS: Keys = {
    "full_attention_interval": 2,
    "rope.dimension_count": HEAD_SIZE // 4,
    "ssm.conv_kernel": 4,
    "ssm.state_size": HEAD_SIZE,
    "ssm.group_count": KV_HEADS,
    "ssm.time_step_rank": HEADS,
    "ssm.inner_size": HEADS * HEAD_SIZE,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
EXPERT_KEYS: Keys = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 8}


@dataclass(frozen=True)
class Case:
    """A model: its settings for transformers, and what they become in GGUF (if it can say them)."""

    model_type: str
    settings: dict[str, Any]
    architecture: str | None
    keys: Keys = field(default_factory=dict)


def stretched(kind: str, **settings: float) -> dict[str, Any]:
    original = {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0}
    return {"rope_parameters": original | {"original_max_position_embeddings": 16} | settings}


CASES = {
    "llama3": Case(
        "llama",
        SIZES | stretched("llama3", low_freq_factor=1.0, high_freq_factor=4.0),
        "llama",
        {"rope.freq_base": 100.0},
    ),
    "mistral": Case(
        "mistral", SIZES | {"sliding_window": 5} | stretched("yarn", truncate=False), None
    ),
    "qwen2": Case(
        "qwen2",
        SIZES | stretched("yarn") | {"head_dim": WIDTH // HEADS, "tie_word_embeddings": True},
        "qwen2",
        YARN_KEYS,
    ),
    "qwen3": Case("qwen3", SIZES, "qwen3"),
    "qwen3moe": Case(
        "qwen3_moe",
        SIZES | EXPERTS | {"norm_topk_prob": True},
        "qwen3moe",
        EXPERT_KEYS,
    ),
    "gemma3": Case(
        "gemma3_text",
        SIZES
        | {"sliding_window": 5, "query_pre_attn_scalar": HEAD_SIZE}
        | {"layer_types": ["sliding_attention", "full_attention"]},
        "gemma3",
        {
            "rope.freq_base": 1e6,
            "attention.sliding_window": 5,
            "attention.sliding_window_pattern": 2,
        },
    ),
    "gpt-oss": Case(
        "gpt_oss",
        SIZES
        | stretched("yarn", truncate=True)
        | {"sliding_window": 5, "num_local_experts": 4, "num_experts_per_tok": 2}
        | {"intermediate_size": 8},
        "gpt-oss",
        YARN_KEYS | EXPERT_KEYS | {"attention.sliding_window": 5},
    ),
    "qwen35": Case("qwen3_5_text", SIZES | DELTA_NETS, "qwen35", DELTA_NET_KEYS),
    "qwen35moe": Case(
        "qwen3_5_moe_text",
        SIZES | DELTA_NETS | EXPERTS | {"shared_expert_intermediate_size": 12},
        "qwen35moe",
        DELTA_NET_KEYS | EXPERT_KEYS | {"expert_shared_feed_forward_length": 12},
    ),
    "gpt2": Case(
        "gpt2",
        {
            "n_layer": LAYERS,
            "n_embd": WIDTH,
            "n_head": HEADS,
            "n_inner": HIDDEN,
            "n_positions": CONTEXT,
        },
        "gpt2",
    ),
}


def seeded_model(case: Case) -> Any:
    """Every parameter is random, gains and biases too, and exact in bf16, in which it is saved."""
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(
        case.model_type, vocab_size=VOCABULARY, **ids, **case.settings
    )
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager"
    ).eval()
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        centre = parameter.data if parameter.ndim == 1 else 0
        noise = torch.randn(parameter.shape, generator=generator) * 0.25
        parameter.data = (centre + noise).bfloat16().float()
    return model


def tiled(tensor: torch.Tensor, axis: int = 0) -> torch.Tensor:
    """Value heads as GGUF orders them: not in groups that share a key head, but cycling."""
    grouped = tensor.unflatten(axis, (KV_HEADS, HEADS // KV_HEADS, -1))
    return grouped.transpose(axis, axis + 1).reshape(tensor.shape)


def delta_net_tensor(name: str, tensor: torch.Tensor) -> tuple[str, torch.Tensor]:
    keys = 2 * KV_HEADS * HEAD_SIZE
    if "conv1d" in name or "in_proj_qkv" in name:
        return name, torch.cat([tensor[:keys], tiled(tensor[keys:])]).squeeze()
    if "A_log" in name:
        return name, tiled(-tensor.exp())
    if "norm" not in name:
        tensor = tiled(tensor, axis=int("out_proj" in name))
    return name.replace("dt_bias", "dt_proj.bias"), tensor


def converted(architecture: str, saved: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in GGUF's layouts, under names that the gguf package can translate."""
    for name, tensor in saved.items():
        if ".experts.0." in name:
            experts = [saved[name.replace("experts.0", f"experts.{index}")] for index in range(4)]
            yield name.replace("experts.0", "experts"), torch.stack(experts)
        elif ".experts." in name and architecture == "gpt-oss":
            stem, kind = name.removesuffix("_bias"), "bias" if "bias" in name else "weight"
            rows = tensor if kind == "bias" else tensor.transpose(1, 2)
            if "gate_up" in name:
                yield f"{stem.replace('gate_up', 'gate')}.{kind}", rows[:, ::2]
                yield f"{stem.replace('gate_up', 'up')}.{kind}", rows[:, 1::2]
            else:
                yield f"{stem}.{kind}", rows
        elif "linear_attn" in name:
            yield delta_net_tensor(name, tensor)
        elif architecture == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            halves = tensor.unflatten(0, (-1, 2, HEAD_SIZE // 2))
            yield name, halves.transpose(1, 2).reshape(tensor.shape)
        elif architecture == "gpt2" and ".c_" in name:
            yield name, tensor.t()
        elif "shared_expert_gate" in name:
            yield name, tensor.squeeze()
        elif architecture in ("gemma3", "qwen35", "qwen35moe") and "norm" in name:
            yield name, tensor + 1
        elif ".experts." not in name:
            yield name.replace("sinks", "sinks.weight"), tensor


def gguf_tensors(folder: Path, architecture: str, config: Any) -> Tensors:
    code = next(code for code, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(code, LAYERS)
    saved = {name: saved.float() for name, saved in load_file(folder / "model.safetensors").items()}
    tensors = {
        names.get_name(name, (".weight", ".bias")): tensor
        for name, tensor in converted(architecture, saved)
    }
    if architecture == "llama":
        plain = 100.0 ** (-torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        tensors["rope_freqs.weight"] = plain / ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")[0]
    return tensors


def write_gguf(folder: Path, case: Case, architecture: str, config: Any) -> None:
    head_size = case.settings.get("head_dim", WIDTH // HEADS)
    keys: Keys = {
        "vocab_size": VOCABULARY,
        "context_length": CONTEXT,
        "block_count": LAYERS,
        "embedding_length": WIDTH,
        "feed_forward_length": HIDDEN,
        "attention.head_count": HEADS,
        "attention.head_count_kv": case.settings.get("num_key_value_heads", HEADS),
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_epsilon"
        if architecture == "gpt2"
        else "attention.layer_norm_rms_epsilon": 1e-5,
    }
    out = gguf.GGUFWriter(folder / "model.gguf", architecture)
    out.add_tokenizer_model("none")
    if architecture.startswith("qwen35"):
        out.add_rope_dimension_sections([1, 1, 0, 0])
    for key, value in (keys | case.keys).items():
        add = {int: out.add_uint32, float: out.add_float32, str: out.add_string}[type(value)]
        add(f"{architecture}.{key}", value)
    for name, tensor in gguf_tensors(folder, architecture, config).items():
        out.add_tensor(name, tensor.contiguous().numpy())
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def main() -> None:
    for name in sys.argv[1:] or CASES:
        torch.manual_seed(1)
        case, folder = CASES[name], FOLDER / name
        shutil.rmtree(folder, ignore_errors=True)
        model = seeded_model(case)
        with torch.no_grad():
            logits = model(torch.tensor([TOKENS])).logits[0].double().numpy()
        model.bfloat16().save_pretrained(folder)
        (folder / "generation_config.json").unlink()
        expected = {"tokens": TOKENS, "logits": np.round(logits, 6).tolist()}
        (folder / "logits.json").write_text(json.dumps(expected) + "\n")
        if case.architecture:
            write_gguf(folder, case, case.architecture, model.config)


if __name__ == "__main__":
    main()
