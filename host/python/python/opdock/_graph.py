"""Graphs, with a method for each op. host/python/write_ops.py writes this file."""

from collections.abc import Sequence
from typing import Literal

from . import _native
from ._native import Value
from ._types import Attrs


# fmt: off
class Graph(_native.Graph):
    """What to compute. Each node is checked as it is added.

    An op's method gives the node's first result, and `name` names the node. With a `registry`,
    `node` takes its plugins' own ops too.
    """

    def abs(self, x: Value, *, name: str | None = None) -> Value:
        """The magnitude of x."""
        return self.node("abs", [x], name=name)

    def sgn(self, x: Value, *, name: str | None = None) -> Value:
        """−1, 0 or 1."""
        return self.node("sgn", [x], name=name)

    def neg(self, x: Value, *, name: str | None = None) -> Value:
        """−x."""
        return self.node("neg", [x], name=name)

    def step(self, x: Value, *, name: str | None = None) -> Value:
        """1 where x > 0, else 0."""
        return self.node("step", [x], name=name)

    def relu(self, x: Value, *, name: str | None = None) -> Value:
        """max(x, 0)."""
        return self.node("relu", [x], name=name)

    def elu(self, x: Value, *, name: str | None = None) -> Value:
        """x where x > 0, else exp(x) − 1."""
        return self.node("elu", [x], name=name)

    def tanh(self, x: Value, *, name: str | None = None) -> Value:
        """The hyperbolic tangent."""
        return self.node("tanh", [x], name=name)

    def sigmoid(self, x: Value, *, name: str | None = None) -> Value:
        """1 / (1 + exp(−x))."""
        return self.node("sigmoid", [x], name=name)

    def silu(self, x: Value, *, name: str | None = None) -> Value:
        """x·sigmoid(x)."""
        return self.node("silu", [x], name=name)

    def softplus(self, x: Value, *, name: str | None = None) -> Value:
        """log(1 + exp(x)), without overflow."""
        return self.node("softplus", [x], name=name)

    def exp(self, x: Value, *, name: str | None = None) -> Value:
        """eˣ."""
        return self.node("exp", [x], name=name)

    def log(self, x: Value, *, name: str | None = None) -> Value:
        """The natural logarithm."""
        return self.node("log", [x], name=name)

    def sqr(self, x: Value, *, name: str | None = None) -> Value:
        """x²."""
        return self.node("sqr", [x], name=name)

    def sqrt(self, x: Value, *, name: str | None = None) -> Value:
        """√x."""
        return self.node("sqrt", [x], name=name)

    def sin(self, x: Value, *, name: str | None = None) -> Value:
        """The sine, of radians."""
        return self.node("sin", [x], name=name)

    def cos(self, x: Value, *, name: str | None = None) -> Value:
        """The cosine, of radians."""
        return self.node("cos", [x], name=name)

    def floor(self, x: Value, *, name: str | None = None) -> Value:
        """Rounds down."""
        return self.node("floor", [x], name=name)

    def ceil(self, x: Value, *, name: str | None = None) -> Value:
        """Rounds up."""
        return self.node("ceil", [x], name=name)

    def round(self, x: Value, *, name: str | None = None) -> Value:
        """Rounds to the nearest integer, halves away from zero."""
        return self.node("round", [x], name=name)

    def trunc(self, x: Value, *, name: str | None = None) -> Value:
        """Rounds towards zero."""
        return self.node("trunc", [x], name=name)

    def gelu(self, x: Value, *, name: str | None = None) -> Value:
        """The tanh form: x/2·(1 + tanh(√(2/π)·(x + 0.044715x³)))."""
        return self.node("gelu", [x], name=name)

    def gelu_erf(self, x: Value, *, name: str | None = None) -> Value:
        """The exact form: x/2·(1 + erf(x/√2))."""
        return self.node("gelu_erf", [x], name=name)

    def gelu_quick(self, x: Value, *, name: str | None = None) -> Value:
        """x·sigmoid(1.702x)."""
        return self.node("gelu_quick", [x], name=name)

    def hardsigmoid(self, x: Value, *, name: str | None = None) -> Value:
        """clamp((x + 3)/6, 0, 1)."""
        return self.node("hardsigmoid", [x], name=name)

    def hardswish(self, x: Value, *, name: str | None = None) -> Value:
        """x·hardsigmoid(x)."""
        return self.node("hardswish", [x], name=name)

    def leaky_relu(self, x: Value, slope: float, *, name: str | None = None) -> Value:
        """x where x > 0, else slope·x."""
        attrs: Attrs = {"slope": slope}
        return self.node("leaky_relu", [x], attrs, name=name)

    def clamp(self, x: Value, min: float, max: float, *, name: str | None = None) -> Value:
        """min(max(x, `min`), `max`)."""
        attrs: Attrs = {"min": min, "max": max}
        return self.node("clamp", [x], attrs, name=name)

    def scale(self, x: Value, scale: float, *, bias: float = 0.0, name: str | None = None) -> Value:
        """x·scale + bias."""
        attrs: Attrs = {"scale": scale, "bias": bias}
        return self.node("scale", [x], attrs, name=name)

    def add(self, a: Value, b: Value, *, name: str | None = None) -> Value:
        """a + b."""
        return self.node("add", [a, b], name=name)

    def sub(self, a: Value, b: Value, *, name: str | None = None) -> Value:
        """a − b."""
        return self.node("sub", [a, b], name=name)

    def mul(self, a: Value, b: Value, *, name: str | None = None) -> Value:
        """a·b."""
        return self.node("mul", [a, b], name=name)

    def div(self, a: Value, b: Value, *, name: str | None = None) -> Value:
        """a / b."""
        return self.node("div", [a, b], name=name)

    def maximum(self, a: Value, b: Value, *, name: str | None = None) -> Value:
        """The larger; NaN if either is."""
        return self.node("maximum", [a, b], name=name)

    def swiglu(self, gate: Value, up: Value, *, name: str | None = None) -> Value:
        """silu(gate)·up."""
        return self.node("swiglu", [gate, up], name=name)

    def geglu(self, gate: Value, up: Value, *, name: str | None = None) -> Value:
        """gelu(gate)·up."""
        return self.node("geglu", [gate, up], name=name)

    def reglu(self, gate: Value, up: Value, *, name: str | None = None) -> Value:
        """relu(gate)·up."""
        return self.node("reglu", [gate, up], name=name)

    def silu_back(self, grad: Value, x: Value, *, name: str | None = None) -> Value:
        """The gradient of `silu` with respect to x: grad·s·(1 + x·(1 − s)), where s =
        sigmoid(x).
        """
        return self.node("silu_back", [grad, x], name=name)

    def reshape(self, x: Value, shape: Sequence[int], *, name: str | None = None) -> Value:
        """The same values in another shape; one extent may be −1. Blocks stay whole."""
        attrs: Attrs = {"shape": shape}
        return self.node("reshape", [x], attrs, name=name)

    def permute(self, x: Value, axes: Sequence[int], *, name: str | None = None) -> Value:
        """Axis i of the result is axis `axes[i]` of x. A block format's last axis stays last."""
        attrs: Attrs = {"axes": axes}
        return self.node("permute", [x], attrs, name=name)

    def slice(
        self, x: Value, axis: int, start: int, stop: int, *, name: str | None = None,
    ) -> Value:
        """NumPy's `start:stop` along one axis. Blocks stay whole."""
        attrs: Attrs = {"axis": axis, "start": start, "stop": stop}
        return self.node("slice", [x], attrs, name=name)

    def cast(self, x: Value, dtype: str, *, name: str | None = None) -> Value:
        """Converts among floats and integers, from any block format to a float, and from a float
        to `q4_0 q4_1 q5_0 q5_1 q8_0` (rounding as the `gguf` package does) or `q1_0` (d = the
        mean magnitude; the bit is set where x ≥ 0). To an integer it truncates and saturates,
        and NaN gives 0.
        """
        attrs: Attrs = {"dtype": dtype}
        return self.node("cast", [x], attrs, name=name)

    def cont(self, x: Value, *, name: str | None = None) -> Value:
        """A dense copy, of any dtype."""
        return self.node("cont", [x], name=name)

    def concat(self, a: Value, b: Value, axis: int, *, name: str | None = None) -> Value:
        """Joins two tensors of one dtype along an axis."""
        attrs: Attrs = {"axis": axis}
        return self.node("concat", [a, b], attrs, name=name)

    def repeat(self, x: Value, shape: Sequence[int], *, name: str | None = None) -> Value:
        """Tiles x up to `shape`, which may have more axes, in front."""
        attrs: Attrs = {"shape": shape}
        return self.node("repeat", [x], attrs, name=name)

    def pad(
        self, x: Value, before: Sequence[int], after: Sequence[int], *, name: str | None = None,
    ) -> Value:
        """Adds zeros: a count before and after each axis. Floats and integers."""
        attrs: Attrs = {"before": before, "after": after}
        return self.node("pad", [x], attrs, name=name)

    def fill(
        self, shape: Sequence[int], value: float, dtype: str, *, name: str | None = None,
    ) -> Value:
        """A float or integer tensor of one value, converted as by `cast`."""
        attrs: Attrs = {"shape": shape, "value": value, "dtype": dtype}
        return self.node("fill", [], attrs, name=name)

    def arange(self, start: float, stop: float, step: float, *, name: str | None = None) -> Value:
        """f32 values start + i·step, as many as NumPy gives."""
        attrs: Attrs = {"start": start, "stop": stop, "step": step}
        return self.node("arange", [], attrs, name=name)

    def get_rows(self, table: Value, ids: Value, *, name: str | None = None) -> Value:
        """`table[…,R,C]`, `ids[…,N]` → f32 `[…,N,C]`, from any float or block dtype."""
        return self.node("get_rows", [table, ids], name=name)

    def set_rows(self, dst: Value, src: Value, ids: Value, *, name: str | None = None) -> Value:
        """`dst[R,C]`, `src[N,C]`, `ids[N]` → `dst`, those rows replaced and converted as by
        `cast`. An id of −1 is skipped; equal ids leave that row unspecified. In place where
        `dst` is state.
        """
        return self.node("set_rows", [dst, src, ids], name=name)

    def sum_rows(self, x: Value, *, name: str | None = None) -> Value:
        """The sum of each row: f32 `[…,1]`."""
        return self.node("sum_rows", [x], name=name)

    def max_rows(self, x: Value, *, name: str | None = None) -> Value:
        """The largest value of each row, which may not be empty: f32 `[…,1]`."""
        return self.node("max_rows", [x], name=name)

    def mean(self, x: Value, *, name: str | None = None) -> Value:
        """The mean of each row, NaN for an empty one: f32 `[…,1]`."""
        return self.node("mean", [x], name=name)

    def sum(self, x: Value, *, name: str | None = None) -> Value:
        """The sum of all values: f32 `[1]`."""
        return self.node("sum", [x], name=name)

    def cumsum(self, x: Value, *, name: str | None = None) -> Value:
        """The inclusive running sum along each row."""
        return self.node("cumsum", [x], name=name)

    def argmax(self, x: Value, *, name: str | None = None) -> Value:
        """The index of each row's largest value, the first of equals: i32 `[…]`. A row may not
        be empty.
        """
        return self.node("argmax", [x], name=name)

    def argsort(self, x: Value, *, descending: bool = False, name: str | None = None) -> Value:
        """The i32 indices that sort each row, equals in index order."""
        attrs: Attrs = {"descending": descending}
        return self.node("argsort", [x], attrs, name=name)

    def top_k(self, x: Value, k: int, *, name: str | None = None) -> Value:
        """The i32 indices of each row's k largest values, largest first, equals in index order."""
        attrs: Attrs = {"k": k}
        return self.node("top_k", [x], attrs, name=name)

    def norm(self, x: Value, eps: float, *, name: str | None = None) -> Value:
        """(x − mean) / √(variance + eps) in each row, with no gain."""
        attrs: Attrs = {"eps": eps}
        return self.node("norm", [x], attrs, name=name)

    def rms_norm(self, x: Value, eps: float, *, name: str | None = None) -> Value:
        """x / √(mean(x²) + eps) in each row, with no gain."""
        attrs: Attrs = {"eps": eps}
        return self.node("rms_norm", [x], attrs, name=name)

    def l2_norm(self, x: Value, eps: float, *, name: str | None = None) -> Value:
        """x / max(‖x‖, eps) in each row."""
        attrs: Attrs = {"eps": eps}
        return self.node("l2_norm", [x], attrs, name=name)

    def group_norm(self, x: Value, groups: int, eps: float, *, name: str | None = None) -> Value:
        """`norm` over each group of channels of `x[N,C,H,W]`; `groups` divides C."""
        attrs: Attrs = {"groups": groups, "eps": eps}
        return self.node("group_norm", [x], attrs, name=name)

    def soft_max(
        self, x: Value, mask: Value | None = None, *, scale: float = 1.0, name: str | None = None,
    ) -> Value:
        """The softmax of each row of x·scale + mask; the mask broadcasts to x. A row that is all
        −∞ gives zeros.
        """
        attrs: Attrs = {"scale": scale}
        return self.node("soft_max", [x, mask], attrs, name=name)

    def mul_mat(
        self, w: Value, x: Value, *, precise: bool = False, name: str | None = None,
    ) -> Value:
        """`w[…,M,K]`, `x[…,N,K]` → f32 `[…,N,M]`. w has any float or block dtype."""
        attrs: Attrs = {"precise": precise}
        return self.node("mul_mat", [w, x], attrs, name=name)

    def out_prod(
        self, a: Value, b: Value, *, precise: bool = False, name: str | None = None,
    ) -> Value:
        """`a[…,K,M]`, `b[…,K,N]` → f32 `[…,N,M]`, the sum over K of outer products. a has any
        float or block dtype.
        """
        attrs: Attrs = {"precise": precise}
        return self.node("out_prod", [a, b], attrs, name=name)

    def mul_mat_id(
        self, w: Value, x: Value, ids: Value, *, precise: bool = False, name: str | None = None,
    ) -> Value:
        """`w[E,M,K]`, `x[T,U or 1,K]`, `ids[T,U]` → f32 `[T,U,M]`: each row times the expert
        that its id names.
        """
        attrs: Attrs = {"precise": precise}
        return self.node("mul_mat_id", [w, x, ids], attrs, name=name)

    def add_id(self, x: Value, bias: Value, ids: Value, *, name: str | None = None) -> Value:
        """`x[T,U,M]`, `bias[E,M]`, `ids[T,U]`: adds each expert's bias."""
        return self.node("add_id", [x, bias, ids], name=name)

    def rope(
        self, x: Value, positions: Value, factors: Value | None = None, *, base: float,
        pairs: Literal["adjacent", "halves"] = "adjacent", dims: int | None = None,
        freq_scale: float = 1.0, name: str | None = None,
    ) -> Value:
        """`x[T,H,D]`, `positions[T]`, `factors[dims/2]`. Pair i, (a, b), becomes (a·cos − b·sin,
        a·sin + b·cos) of position·freq_scale·base^(−2i/dims) / `factors[i]`. `"halves"` pairs i
        with i + dims/2. `dims` is even, and D unless given; values past it pass through.
        """
        attrs: Attrs = {"base": base, "pairs": pairs, "dims": dims, "freq_scale": freq_scale}
        return self.node("rope", [x, positions, factors], attrs, name=name)

    def flash_attn(
        self, q: Value, k: Value, v: Value, mask: Value | None = None, ranges: Value | None = None,
        sinks: Value | None = None, *, scale: float, softcap: float = 0.0, lse: bool = False,
        precise: bool = False, name: str | None = None,
    ) -> Value:
        """`q[H,T,D]`, `k[G,S,D]`, `v[G,S,Dv]`, `mask[T,S]`, `ranges[T,2]`, `sinks[H]` → f32
        `[T,H,Dv]`. A score is s = scale·q·k, or softcap·tanh(s/softcap), plus the mask. Query t
        sees keys from `ranges[t,0]` up to, not including, `ranges[t,1]`; both lie in 0..=S. A
        key outside the range, or masked by −∞, has no effect, NaN or not; a query that sees none
        gives zeros. A sink is one more score, with no value. K and V have any two float or block
        dtypes. `lse` adds a second result, f32 `[T,H]`: the log-sum-exp of the scores, the sink
        included, and −∞ where there are none.
        """
        attrs: Attrs = {"scale": scale, "softcap": softcap, "lse": lse, "precise": precise}
        return self.node("flash_attn", [q, k, v, mask, ranges, sinks], attrs, name=name)

    def gated_delta_net(
        self, q: Value, k: Value, v: Value, g: Value, beta: Value, state: Value,
        slots: Value | None = None, lengths: Value | None = None, *, name: str | None = None,
    ) -> Value:
        """`q[T,H,D]`, `k[T,H,D]`, `v[T,H,Dv]`, `g[T,H]`, `beta[T,H]`, f32 `state[H,D,Dv]`. For
        each t: S ← S·exp(g); S ← S + k ⊗ beta·(v − Sᵀk); out = Sᵀq/√D. The results are f32
        `[T,H,Dv]` and the new state, in place where `state` is state. With `slots[B]`, the
        tokens are B equal runs, `state` is `[N,H,D,Dv]`, and run b uses slot `slots[b]`; slots
        differ, and −1 skips the run. With `lengths[B]` (B = 1 without slots), only the first
        `lengths[b]` tokens of run b count, 0..=T/B. A skipped token gives zeros and leaves the
        state alone.
        """
        return self.node("gated_delta_net", [q, k, v, g, beta, state, slots, lengths], name=name)

    def ssm_conv(self, x: Value, w: Value, *, name: str | None = None) -> Value:
        """`x[C,T+W−1]`, `w[C,W]` → f32 `[T,C]`: a depthwise convolution, with no flip."""
        return self.node("ssm_conv", [x, w], name=name)

    def im2col(
        self, x: Value, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int],
        dilation: Sequence[int], *, name: str | None = None,
    ) -> Value:
        """`x[N,C,H,W]` → `[N,OH,OW,C·KH·KW]`: each window as a row."""
        attrs: Attrs = {
            "kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation,
        }
        return self.node("im2col", [x], attrs, name=name)

    def im2col_back(
        self, columns: Value, size: Sequence[int], kernel: Sequence[int], stride: Sequence[int],
        padding: Sequence[int], dilation: Sequence[int], *, name: str | None = None,
    ) -> Value:
        """The transpose of `im2col`: `columns[N,OH,OW,C·KH·KW]` → f32 `[N,C,H,W]`, where `size`
        is `[H, W]`.
        """
        attrs: Attrs = {
            "size": size, "kernel": kernel, "stride": stride, "padding": padding,
            "dilation": dilation,
        }
        return self.node("im2col_back", [columns], attrs, name=name)

    def conv_2d(
        self, w: Value, x: Value, stride: Sequence[int], padding: Sequence[int],
        dilation: Sequence[int], *, precise: bool = False, name: str | None = None,
    ) -> Value:
        """`w[O,C,KH,KW]`, `x[N,C,H,W]` → f32 `[N,O,OH,OW]`. A product, with no flip."""
        attrs: Attrs = {
            "stride": stride, "padding": padding, "dilation": dilation, "precise": precise,
        }
        return self.node("conv_2d", [w, x], attrs, name=name)

    def pool_2d(
        self, x: Value, mode: Literal["max", "avg"], kernel: Sequence[int], stride: Sequence[int],
        padding: Sequence[int], *, name: str | None = None,
    ) -> Value:
        """`x[N,C,H,W]` → `[N,C,OH,OW]`. Padding is at most half the kernel; `"max"` ignores it,
        and `"avg"` counts it as zeros.
        """
        attrs: Attrs = {"mode": mode, "kernel": kernel, "stride": stride, "padding": padding}
        return self.node("pool_2d", [x], attrs, name=name)

    def upscale(
        self, x: Value, size: Sequence[int], mode: Literal["nearest", "bilinear"], *,
        name: str | None = None,
    ) -> Value:
        """Resizes `x[N,C,H,W]` to `size`, up or down. With scale = H / OH rounded to f32,
        `"nearest"` reads row floor(i·scale), and `"bilinear"` interpolates at max((i + ½)·scale
        − ½, 0); columns likewise.
        """
        attrs: Attrs = {"size": size, "mode": mode}
        return self.node("upscale", [x], attrs, name=name)

    def rms_norm_back(self, grad: Value, x: Value, eps: float, *, name: str | None = None) -> Value:
        """The gradient of `rms_norm` with respect to x, which has grad's shape."""
        attrs: Attrs = {"eps": eps}
        return self.node("rms_norm_back", [grad, x], attrs, name=name)

    def soft_max_back(
        self, grad: Value, y: Value, *, scale: float = 1.0, name: str | None = None,
    ) -> Value:
        """The gradient of `soft_max` with respect to x, from its result: scale·y·(grad −
        grad·y).
        """
        attrs: Attrs = {"scale": scale}
        return self.node("soft_max_back", [grad, y], attrs, name=name)

    def rope_back(
        self, grad: Value, positions: Value, factors: Value | None = None, *, base: float,
        pairs: Literal["adjacent", "halves"] = "adjacent", dims: int | None = None,
        freq_scale: float = 1.0, name: str | None = None,
    ) -> Value:
        """The gradient of `rope` with respect to x: grad, turned back by the same angles."""
        attrs: Attrs = {"base": base, "pairs": pairs, "dims": dims, "freq_scale": freq_scale}
        return self.node("rope_back", [grad, positions, factors], attrs, name=name)

    def get_rows_back(
        self, grad: Value, ids: Value, rows: int, *, name: str | None = None,
    ) -> Value:
        """`grad[…,N,C]`, `ids[…,N]` → f32 `[…,rows,C]`: each row is the sum of those with its
        id.
        """
        attrs: Attrs = {"rows": rows}
        return self.node("get_rows_back", [grad, ids], attrs, name=name)

    def repeat_back(self, grad: Value, shape: Sequence[int], *, name: str | None = None) -> Value:
        """f32 of `shape`, which tiles grad: the sum of the tiles. It also undoes a broadcast."""
        attrs: Attrs = {"shape": shape}
        return self.node("repeat_back", [grad], attrs, name=name)

    def pool_2d_back(
        self, grad: Value, x: Value, mode: Literal["max", "avg"], kernel: Sequence[int],
        stride: Sequence[int], padding: Sequence[int], *, name: str | None = None,
    ) -> Value:
        """The gradient of `pool_2d` with respect to x, in f32. With `"max"`, a window's goes to
        its first largest value, or to its last NaN.
        """
        attrs: Attrs = {"mode": mode, "kernel": kernel, "stride": stride, "padding": padding}
        return self.node("pool_2d_back", [grad, x], attrs, name=name)

    def flash_attn_back(
        self, grad: Value, q: Value, k: Value, v: Value, lse: Value, delta: Value,
        mask: Value | None = None, ranges: Value | None = None, *, scale: float,
        softcap: float = 0.0, precise: bool = False, name: str | None = None,
    ) -> Value:
        """The gradients of `flash_attn` with respect to q, k and v, token by token: f32
        `[T,H,D]`, `[S,G,D]` and `[S,G,Dv]`. `grad[T,H,Dv]` is its result's, and f32 `lse[T,H]`
        is its second result. f32 `delta[T,H]` is the dot product of grad and the result, less
        the gradient of lse. A visible key has the weight p = exp(score − lse), and its score the
        gradient p·(grad·v − delta). K and V are floats, and their hidden rows must be finite.
        """
        attrs: Attrs = {"scale": scale, "softcap": softcap, "precise": precise}
        return self.node(
            "flash_attn_back", [grad, q, k, v, lse, delta, mask, ranges], attrs, name=name,
        )

    def cross_entropy_loss(self, logits: Value, labels: Value, *, name: str | None = None) -> Value:
        """`logits[N,V]`, `labels[N]` → f32 `[1]`: the mean of −log softmax at the label, over
        the rows whose label is not −100; 0 if there are none.
        """
        return self.node("cross_entropy_loss", [logits, labels], name=name)

    def cross_entropy_loss_back(
        self, grad: Value, logits: Value, labels: Value, *, name: str | None = None,
    ) -> Value:
        """Its gradient with respect to the logits, in f32, from f32 `grad[1]`. A row whose label
        is −100 gets zeros.
        """
        return self.node("cross_entropy_loss_back", [grad, logits, labels], name=name)

    def opt_step_sgd(
        self, param: Value, grad: Value, rate: Value, factor: Value | None = None, *,
        weight_decay: float = 0.0, name: str | None = None,
    ) -> Value:
        """param − rate·(factor·grad + weight_decay·param), in place where the f32 `param` is
        state. `rate` and `factor` are f32 `[1]`.
        """
        attrs: Attrs = {"weight_decay": weight_decay}
        return self.node("opt_step_sgd", [param, grad, rate, factor], attrs, name=name)

    def opt_step_adamw(
        self, param: Value, grad: Value, mean: Value, variance: Value, rate: Value, step: Value,
        factor: Value | None = None, *, beta1: float = 0.9, beta2: float = 0.999,
        eps: float = 1e-08, weight_decay: float = 0.01, name: str | None = None,
    ) -> Value:
        """A step of PyTorch's AdamW with the gradient factor·grad. The results are the new f32
        `param`, `mean` and `variance`, in place where those are state. `rate` and `factor` are
        f32 `[1]`, and the integer `step[1]` counts from 1.
        """
        attrs: Attrs = {"beta1": beta1, "beta2": beta2, "eps": eps, "weight_decay": weight_decay}
        return self.node(
            "opt_step_adamw", [param, grad, mean, variance, rate, step, factor], attrs, name=name,
        )
