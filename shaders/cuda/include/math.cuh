// The formulas that several kernels share.
#pragma once
#include "common.cuh"

DEVICE float sigmoid(float x) { return __fdividef(1, 1 + expf(-x)); }
DEVICE float silu(float x) { return x * sigmoid(x); }
DEVICE float relu(float x) { return x < 0 ? 0 : x; }
// 1 + tanh(u) is 2·sigmoid(2u), which does not cancel.
DEVICE float gelu(float x) { return x * sigmoid(1.59576912f * x * (1 + 0.044715f * x * x)); }

enum : u32 { NO_GLU, SWIGLU, GEGLU, REGLU };

DEVICE float glu(u32 kind, float gate, float up) {
    return (kind == SWIGLU ? silu(gate) : kind == GEGLU ? gelu(gate) : relu(gate)) * up;
}

// The cosine and the sine by which `rope` turns a pair. The angle is counted in turns, in f64, so
// that a late position loses nothing.
template <class Rope> DEVICE float2 rotation(const Rope& rope, u32 token, u32 pair) {
    double turns = rope.positions.integer(token) * rope.first_turn, power = rope.ratio;
    float factor = rope.factors.present() ? rope.factors.get(pair) : 1;
    for (u32 bits = pair; bits; bits /= 2, power *= power) turns *= bits & 1 ? power : 1;
    if (factor != 1) turns /= factor;
    float2 result;
    sincospif(2 * (float)(turns - rint(turns)), &result.y, &result.x);
    return result;
}

// A key that sorts as its value does: NaN last, and both zeros alike.
DEVICE u32 rank_of(float value) {
    u32 bits = __float_as_uint(value);
    return value != value ? ~0u : value == 0 ? 1u << 31 : bits >> 31 ? ~bits : bits | 1u << 31;
}

// Sorting these upwards puts equal values in the order of their indices.
DEVICE u64 sort_key(float value, u32 index, bool descending) {
    return (u64)(descending ? ~rank_of(value) : rank_of(value)) << 32 | index;
}

// For rounding to f16: the power of two that brings values up to `peak` under 2^14.
DEVICE float fitting_scale(float peak) {
    int exponent = __float_as_uint(peak) >> 23 & 255;
    return __uint_as_float(min(267 - exponent, 227) << 23);
}

// The reciprocal of a power of two.
DEVICE float inverse_scale(float scale) { return __uint_as_float(0x7f000000 - __float_as_uint(scale)); }
