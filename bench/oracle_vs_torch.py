#!/usr/bin/env python3
"""Check the conformance kit's oracle against PyTorch, on every node of every case.

    cargo run --release -p opdock-check --example dump_oracle | oracle_vs_torch.py

Arithmetic is compared in f64, and data movement bit for bit. Block formats are decoded and encoded
by the gguf package, but for q1_0, which it lacks. Where docs/ops.md departs from PyTorch, a comment
says so. The exit status is 1 if anything differs. Needs torch, and gguf 0.19 or later.
"""

import json
import math
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any, BinaryIO

import gguf
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

PLAIN = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "i32": torch.int32,
    "i64": torch.int64,
}
# These get their inputs as they are stored, and must give the same bits.
MOVEMENT = {"reshape", "permute", "slice", "cont", "concat", "repeat", "pad", "cast", "set_rows"}
# The largest difference, as a part of the value or of the tensor's typical value.
TOLERANCE = 1e-9
# The oracle rounds the scale to f32, as PyTorch does for an f32 image but not for an f64 one.
BILINEAR_TOLERANCE = 2e-5
INF = math.inf


def decode(dtype: str, shape: list[int], data: bytes) -> Tensor:
    """A tensor of its own dtype, or f32 for a block format."""
    if not data:
        return torch.zeros(shape, dtype=PLAIN.get(dtype, torch.float32))
    if dtype in PLAIN:
        return torch.frombuffer(bytearray(data), dtype=PLAIN[dtype]).reshape(shape)
    raw = np.frombuffer(data, np.uint8)
    if dtype == "q1_0":
        blocks = raw.reshape(-1, 18)
        d = blocks[:, :2].copy().view(np.float16).astype(np.float32)
        values = np.where(np.unpackbits(blocks[:, 2:], axis=1, bitorder="little"), d, -d)
    else:
        values = gguf.dequantize(raw, gguf.GGMLQuantizationType[dtype.upper()])
    return torch.from_numpy(values).reshape(shape)


def cast(x: Tensor, dtype: str) -> Tensor:
    """x as `decode` would give it after a conversion to dtype."""
    if dtype in ("i32", "i64") and x.dtype != PLAIN[dtype]:
        # opdock saturates, and makes 0 of NaN; PyTorch leaves both undefined.
        limits, wide = torch.iinfo(PLAIN[dtype]), x.double().nan_to_num(0)
        inside = wide.to(PLAIN[dtype]).masked_fill(wide >= limits.max, limits.max)
        return inside.masked_fill(wide <= limits.min, limits.min)
    if dtype in PLAIN or x.numel() == 0:
        return x.to(PLAIN.get(dtype, torch.float32))
    if dtype == "q1_0":
        blocks = x.double().reshape(-1, 128)
        d = blocks.abs().mean(1, keepdim=True).float().half().float()
        return torch.where(blocks >= 0, d, -d).reshape(x.shape)
    raw = gguf.quantize(x.float().numpy(), gguf.GGMLQuantizationType[dtype.upper()])
    return decode(dtype, list(x.shape), raw.tobytes())


def checked(ids: Tensor, count: int) -> Tensor:
    """PyTorch would count a negative index from the end."""
    if ((ids < 0) | (ids >= count)).any():
        raise IndexError
    return ids.long()


def set_rows(dst: Tensor, src: Tensor, ids: Tensor, dtype: str) -> Tensor:
    return dst.index_copy(0, checked(ids[ids != -1], len(dst)), cast(src, dtype)[ids != -1])


def gradient(f: Callable[[Tensor], Tensor], x: Tensor, grad: Tensor) -> Tensor:
    x = x.expand_as(x + grad).clone().requires_grad_()
    return torch.autograd.grad(f(x), x, grad.expand_as(x))[0]


def soft_max(x: Tensor, mask: Tensor | None = None, scale: float = 1.0) -> Tensor:
    scores = x * scale + (0 if mask is None else mask)
    # PyTorch gives NaN for a row that is all -inf.
    return scores.softmax(-1).masked_fill((scores == -INF).all(-1, keepdim=True), 0)


def divided(first: Tensor, second: Tensor) -> Tensor:
    """first, with its batches repeated as for grouped heads."""
    first = first.reshape((1,) * (second.dim() - first.dim()) + first.shape)
    for axis in range(-second.dim(), -2):
        first = first.repeat_interleave(second.shape[axis] // first.shape[axis], axis)
    return first


def mul_mat_id(w: Tensor, x: Tensor, ids: Tensor) -> Tensor:
    every = torch.einsum("emk,tuk->tuem", w, x).expand(*ids.shape, -1, -1)
    return every.take_along_dim(checked(ids, len(w))[..., None, None], 2).squeeze(2)


def rope(x: Tensor, positions: Tensor, factors: Tensor | None, **attrs: Any) -> Tensor:
    dims = attrs.get("dims", x.shape[-1])
    rates = attrs["base"] ** (-torch.arange(0, dims, 2).double() / dims)
    rates = rates * attrs.get("freq_scale", 1) / (1 if factors is None else factors)
    angles = torch.outer(positions.double(), rates)[:, None]
    first, second = slice(0, dims, 2), slice(1, dims, 2)
    if attrs.get("pairs") == "halves":
        first, second = slice(0, dims // 2), slice(dims // 2, dims)
    turned = torch.complex(x[..., first], x[..., second]) * torch.polar(angles**0, angles)
    out = x.clone()
    out[..., first], out[..., second] = turned.real, turned.imag
    return out


def full_mask(mask: Tensor | None, ranges: Tensor | None, q: Tensor, k: Tensor) -> Tensor:
    keys = torch.arange(k.shape[1])
    mask = torch.zeros(q.shape[1], len(keys)).double() if mask is None else mask
    if ranges is None:
        return mask
    start, end = checked(ranges, len(keys) + 1).T[..., None]
    return mask.masked_fill((keys < start) | (keys >= end), -INF)


def flash_attn(*inputs: Any, scale: float, softcap: float = 0, lse: bool = False) -> list[Tensor]:
    q, k, v, mask, ranges, sinks = inputs
    keys, mask = range(k.shape[1]), full_mask(mask, ranges, q, k)
    scores = scale * q @ divided(k, q).mT
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    # In PyTorch a NaN spreads from a hidden key; in opdock, only to the queries that see it.
    scores = (scores + mask).masked_fill(mask == -INF, -INF)
    spoiled = (mask > -INF).double() @ divided(v, q).isfinite().logical_not().double() > 0
    k, v = k.nan_to_num(0, 0, 0), v.nan_to_num(0, 0, 0)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, q.shape[1], 1)], -1)
    if sinks is None and not softcap and len(keys) and not scores.isnan().any():
        out = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    else:
        out = soft_max(scores)[..., : len(keys)] @ divided(v, q)
    return [out.masked_fill(spoiled, math.nan).transpose(0, 1), scores.logsumexp(-1).T][: 1 + lse]


def gated_delta_net(*inputs: Any) -> list[Tensor]:
    q, k, v, g, beta, state, slots, lengths = inputs
    states = state.clone() if slots is not None else state[None].clone()
    slots = torch.zeros(1) if slots is None else slots
    out, run_len = torch.zeros_like(v), len(q) // len(slots)
    for run in (slots != -1).nonzero()[:, 0].tolist():
        s = states[checked(slots[run], len(states)).item()]
        length = run_len if lengths is None else int(checked(lengths[run], run_len + 1))
        for t in range(run * run_len, run * run_len + length):
            s *= g[t, :, None, None].exp()
            change = beta[t, :, None] * (v[t] - torch.einsum("hdv,hd->hv", s, k[t]))
            s += torch.einsum("hd,hv->hdv", k[t], change)
            out[t] = torch.einsum("hdv,hd->hv", s, q[t]) / math.sqrt(q.shape[-1])
    return [out, states.reshape(state.shape)]


def pool_2d(x: Tensor, mode: str, kernel: Any, stride: Any, padding: Any) -> Tensor:
    if mode == "max":
        return F.max_pool2d(x, kernel, stride, padding)
    return F.avg_pool2d(x, kernel, stride, padding)


def upscale(x: Tensor, size: list[int], mode: str) -> Tensor:
    resized: Tensor = F.interpolate(x.float() if mode == "nearest" else x, size, mode=mode)
    return resized


def back(f: Callable[[Tensor], Tensor], x: Tensor, grad: Tensor) -> Tensor:
    x = x.clone().requires_grad_()
    return torch.autograd.grad(f(x), x, grad)[0]


def flash_attn_back(*inputs: Any, scale: float, softcap: float = 0) -> list[Tensor]:
    """With lse and delta given, the gradient is that of the sum of p * (grad . v - delta)."""
    grad, *qkv, lse, delta, mask, ranges = inputs
    q, k, v = qkv = [x.clone().requires_grad_() for x in qkv]
    scores = scale * q @ divided(k, q).mT
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    mask = full_mask(mask, ranges, q, k)
    weights = (scores + mask - lse.T[..., None]).masked_fill(mask == -INF, -INF).exp()
    total = (weights * (grad.transpose(0, 1) @ divided(v, q).mT - delta.T[..., None])).sum()
    return [x.transpose(0, 1) for x in torch.autograd.grad(total, qkv)]


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    # PyTorch gives NaN if every row is left out.
    counted = max(int((labels != -100).sum()), 1)
    return F.cross_entropy(logits, labels.long(), reduction="sum")[None] / counted


def step_at(rate: Tensor, optimiser: torch.optim.Optimizer) -> None:
    # The constructors refuse a rate below zero, and the steps do not.
    optimiser.param_groups[0]["lr"] = float(rate)
    optimiser.step()


def sgd(*inputs: Any, weight_decay: float = 0) -> Tensor:
    param, grad, rate, factor = inputs
    param.grad = grad if factor is None else grad * factor[0]
    step_at(rate, torch.optim.SGD([param], weight_decay=weight_decay))
    return torch.as_tensor(param)


def adamw(*inputs: Any, beta1: float = 0.9, beta2: float = 0.999, **attrs: float) -> list[Tensor]:
    param, grad, mean, variance, rate, step, factor = inputs
    param.grad = grad if factor is None else grad * factor[0]
    # The defaults are f32 numbers.
    eps, decay = attrs.get("eps", np.float32(1e-8)), attrs.get("weight_decay", np.float32(0.01))
    optimiser = torch.optim.AdamW([param], 0.0, (beta1, beta2), float(eps), float(decay))
    optimiser.state[param] = {"step": step[0] - 1.0, "exp_avg": mean, "exp_avg_sq": variance}
    step_at(rate, optimiser)
    return [param, mean, variance]


SAME_NAME = (
    "abs neg relu tanh sigmoid exp log sqrt sin cos floor ceil trunc add sub mul div maximum"
)
OPS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in SAME_NAME.split()},
    **{name: getattr(F, name) for name in ["elu", "silu", "hardsigmoid", "hardswish"]},
    # NaN propagates through these two, and halves round away from zero.
    "sgn": lambda x: x.where(x.isnan(), x.sign()),
    "step": lambda x: x.where(x.isnan(), x.heaviside(x.new_zeros(()))),
    "round": lambda x: x.round().where(x.frac().abs() != 0.5, x + x.frac()),
    "sqr": torch.square,
    "softplus": lambda x: F.softplus(x, threshold=40),
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "gelu_erf": F.gelu,
    "gelu_quick": lambda x: x * (1.702 * x).sigmoid(),
    "leaky_relu": lambda x, slope: F.leaky_relu(x, slope),
    "clamp": torch.clamp,
    "scale": lambda x, scale, bias=0: x * scale + bias,
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "geglu": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    "reglu": lambda gate, up: gate.relu() * up,
    "silu_back": lambda grad, x: gradient(F.silu, x, grad),
    "reshape": torch.reshape,
    "permute": lambda x, axes: x.permute(axes),
    "slice": lambda x, axis, start, stop: x.movedim(axis, 0)[start:stop].movedim(0, axis),
    "cont": torch.clone,
    "cast": cast,
    "concat": lambda a, b, axis: torch.cat([a, b], axis),
    "repeat": lambda x, shape: x.tile(
        [
            whole // part
            for whole, part in zip(shape, [1] * (len(shape) - x.dim()) + [*x.shape], strict=True)
        ]
    ),
    "pad": lambda x, before, after: F.pad(
        x, [n for pair in zip(after, before, strict=True) for n in pair][::-1]
    ),
    "fill": lambda shape, value, dtype: torch.full(shape, value, dtype=torch.float64),
    "arange": lambda start, stop, step: torch.arange(start, stop, step, dtype=torch.float64),
    "get_rows": lambda x, ids: x.take_along_dim(checked(ids, x.shape[-2])[..., None], -2),
    "set_rows": set_rows,
    "sum_rows": lambda x: x.sum(-1, keepdim=True),
    "max_rows": lambda x: x.amax(-1, keepdim=True),
    "mean": lambda x: x.mean(-1, keepdim=True),
    "sum": lambda x: x.sum()[None],
    "cumsum": lambda x: x.cumsum(-1),
    "argmax": lambda x: x.argmax(-1),
    "argsort": lambda x, descending=False: x.argsort(descending=descending, stable=True),
    # torch.topk leaves the order of equals open.
    "top_k": lambda x, k: x.argsort(descending=True, stable=True)[..., :k],
    "norm": lambda x, eps: F.layer_norm(x, x.shape[-1:], eps=eps),
    "rms_norm": lambda x, eps: F.rms_norm(x, x.shape[-1:], eps=eps),
    "l2_norm": lambda x, eps: F.normalize(x, dim=-1, eps=eps),
    "group_norm": lambda x, groups, eps: torch.group_norm(x, groups, eps=eps),
    "soft_max": soft_max,
    "mul_mat": lambda w, x: x @ divided(w, x).mT,
    "out_prod": lambda a, b: b.mT @ divided(a, b),
    "mul_mat_id": mul_mat_id,
    "add_id": lambda x, bias, ids: x + F.embedding(checked(ids, len(bias)), bias),
    "rope": rope,
    "flash_attn": flash_attn,
    "gated_delta_net": gated_delta_net,
    "ssm_conv": lambda x, w: F.conv1d(x, w[:, None], groups=len(w)).T,
    "im2col": lambda x, kernel, **window: F.unfold(x, kernel, **window).mT,
    "im2col_back": lambda x, size, kernel, **window: F.fold(
        x.flatten(1, 2).mT, size, kernel, **window
    ),
    "conv_2d": lambda w, x, **window: F.conv2d(x, w, **window),
    "pool_2d": pool_2d,
    "upscale": upscale,
    "rms_norm_back": lambda grad, x, eps: back(lambda x: OPS["rms_norm"](x, eps), x, grad),
    "soft_max_back": lambda grad, y, scale=1: (
        scale * torch.ops.aten._softmax_backward_data(grad, y, -1, y.dtype)
    ),
    "rope_back": lambda grad, *rest, **attrs: back(lambda x: rope(x, *rest, **attrs), grad, grad),
    "get_rows_back": lambda grad, ids, rows: back(
        lambda x: OPS["get_rows"](x, ids),
        grad.new_zeros(*ids.shape[:-1], rows, grad.shape[-1]),
        grad,
    ),
    "repeat_back": lambda grad, shape: back(
        lambda x: OPS["repeat"](x, grad.shape), grad.new_zeros(shape), grad
    ),
    "pool_2d_back": lambda grad, x, **attrs: back(lambda x: pool_2d(x, **attrs), x, grad),
    "flash_attn_back": flash_attn_back,
    "cross_entropy_loss": cross_entropy,
    "cross_entropy_loss_back": lambda grad, x, labels: back(
        lambda x: cross_entropy(x, labels), x, grad
    ),
    "opt_step_sgd": sgd,
    "opt_step_adamw": adamw,
}


def same_bits(ours: Tensor, theirs: Tensor) -> bool:
    same = (ours == theirs) & (ours.signbit() == theirs.signbit()) | ours.isnan() & theirs.isnan()
    return ours.dtype == theirs.dtype and ours.shape == theirs.shape and bool(same.all())


def close(ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
    typical = float(ours.nan_to_num(0, 0, 0).abs().median()) + 1e-3
    return bool(
        torch.allclose(theirs.double(), ours, tolerance, tolerance * typical, equal_nan=True)
    )


def agrees(node: dict[str, Any], stream: BinaryIO) -> bool | None:
    """Reads one node's tensors and compares its results; None if they are empty."""

    def read(tensor: dict[str, Any]) -> Tensor:
        return decode(tensor["dtype"], tensor["shape"], stream.read(tensor["bytes"]))

    op, attrs = node["op"], {k: v for k, v in node["attrs"].items() if k != "precise"}
    attrs = {k: float(v["float"]) if isinstance(v, dict) else v for k, v in attrs.items()}
    inputs = [tensor and read(tensor) for tensor in node["inputs"]]
    ours = []
    for result in node["results"] or []:
        stored = read(result["stored"])
        unrounded = stream.read(8 * stored.numel() * result["unrounded"])
        values = torch.from_numpy(np.frombuffer(unrounded).copy())
        ours.append(stored if op in MOVEMENT else values.reshape(stored.shape))
    if ours and not any(x.numel() for x in ours):
        return None

    if op not in MOVEMENT:
        inputs = [x.double() if x is not None and x.is_floating_point() else x for x in inputs]
    if op == "set_rows":
        attrs["dtype"] = node["inputs"][0]["dtype"]
    if op == "cast" and attrs["dtype"] == node["inputs"][0]["dtype"]:
        op, attrs = "cont", {}
    try:
        theirs = OPS[op](*inputs, **attrs)
    except IndexError:
        return node["results"] is None
    theirs = theirs if isinstance(theirs, list) else [theirs]
    if op == "im2col":
        ours = [ours[0].flatten(1, 2)]
    if [x.shape for x in ours] != [x.shape for x in theirs]:
        return False
    if op in MOVEMENT:
        return same_bits(ours[0], theirs[0])
    tolerance = BILINEAR_TOLERANCE if attrs.get("mode") == "bilinear" else TOLERANCE
    return all(close(a, b, tolerance) for a, b in zip(ours, theirs, strict=True) if a.numel())


def main() -> int:
    if "MXFP4" not in gguf.GGMLQuantizationType.__members__:
        sys.exit("this gguf package is too old: pip install 'gguf>=0.19'")
    np.seterr(all="ignore")
    torch.set_num_threads(1)
    agreed: Counter[str] = Counter()
    differed = 0
    while line := sys.stdin.buffer.readline():
        node = json.loads(line)
        verdict = agrees(node, sys.stdin.buffer)
        agreed[node["op"]] += verdict is True
        if verdict is False:
            differed += 1
            print(f"{node['op']} in {node['case']} differs")
    unchecked = [op for op in OPS if not agreed[op]]
    print(f"PyTorch {torch.__version__}: {agreed.total()} nodes of {len(+agreed)} ops agree")
    print(f"{differed} nodes differ; ops never checked: {', '.join(unchecked) or 'none'}")
    return 1 if differed or unchecked else 0


if __name__ == "__main__":
    sys.exit(main())
