// Formulas that are cheap enough to keep up with memory, and right to a fraction of the last place of
// a 16-bit float.
#pragma once
#include "common.cuh"

// The sine or the cosine of a value in f16's range. Adding 1.5·2^23 rounds to an integer, whose
// parity is then the last bit.
template <bool COSINE> DEVICE float short_wave(float x) {
    const float WHOLE = 12582912, PER_PI = 0.318309886f;
    float rounded = COSINE ? fmaf(x, PER_PI, 0.5f) + WHOLE : fmaf(x, PER_PI, WHOLE);
    float half_turns = COSINE ? rounded - WHOLE - 0.5f : rounded - WHOLE;
    float r = fmaf(half_turns, -1.50995799e-7f, fmaf(half_turns, -3.14159250f, x)), s = r * r;
    float sine = r * (1 + s * (-0.166666606f + s * (0.008333089f + s * (-0.000198110302f + s * 2.60849032e-06f))));
    return __uint_as_float(__float_as_uint(sine) ^ __float_as_uint(rounded) << 31);
}

// Here and below both sides of a choice are computed first, so that lanes do not branch.
DEVICE float short_elu(float x) {
    float series = x * (1 + x * (1 / 2.0f + x * (1 / 6.0f + x * (1 / 24.0f))));
    float whole = quick_exp(x) - 1, negative = x > -1 / 16.0f ? series : whole;
    return x > 0 ? x : negative;
}

// For x from 0 to 1.
DEVICE float short_log1p(float x) {
    float series = x * (1 - x * (1 / 2.0f - x * (1 / 3.0f - x * (1 / 4.0f))));
    float whole = 0.693147181f * quick_log2(1 + x);
    return x < 1 / 32.0f ? series : whole;
}

// The standard normal distribution function, to an absolute 1e-7. Its tail's logarithm is a polynomial.
DEVICE float short_normal_cdf(float x) {
    const float FIT[] = {1.69986605e-5f, -7.74671835e-5f, -4.00830025e-4f, 0.00740129327f,
                         -0.0527170419f, -0.459143275f, -1.15111129f, -1};
    float series = -1.02751538e-6f;
    UNROLL for (int i = 0; i < 8; i++) series = series * fabsf(x) + FIT[i];
    float tail = quick_exp2(series);
    return x < 0 ? tail : 1 - tail;
}
