// The unary and binary ops, each as a function of one value or two. A product rounds on its own, so it
// is the same next to a sum.
#pragma once
#include "math.cuh"
#include "short_math.cuh"

// `stored` is the result's dtype.
#define OP(NAME, VALUE) \
    DEVICE float op_##NAME(u32 stored, float x, float y, float first, float second) { return VALUE; }
DEVICE float hardsigmoid(float x) { return x <= -3 ? 0 : x >= 3 ? 1 : (x + 3) * (1 / 6.0f); }

OP(abs, fabsf(x))
OP(sgn, x > 0 ? 1 : x < 0 ? -1 : x)
OP(neg, -x)
OP(step, x > 0 ? 1 : x <= 0 ? 0 : x)
OP(relu, relu(x))
OP(elu, stored != F32 ? short_elu(x) : x > 0 ? x : expm1f(x))
OP(tanh, tanhf(x))
OP(sigmoid, sigmoid(x))
OP(silu, silu(x))
OP(softplus, relu(x) + (stored == F32 ? log1pf(expf(-fabsf(x))) : short_log1p(quick_exp(-fabsf(x)))))
OP(exp, expf(x))
OP(log, stored == F32 ? logf(x) : __logf(x))
OP(sqr, __fmul_rn(x, x))
OP(sqrt, stored == F32 ? sqrtf(x) : quick_sqrt(x))
OP(sin, stored == F16 ? short_wave<false>(x) : sinf(x))
OP(cos, stored == F16 ? short_wave<true>(x) : cosf(x))
OP(floor, floorf(x))
OP(ceil, ceilf(x))
OP(round, roundf(x))
OP(trunc, truncf(x))
OP(gelu, gelu(x))
OP(gelu_erf, stored == F32 ? x / 2 * (1 + erff(0.70710678f * x)) : x * short_normal_cdf(x))
OP(gelu_quick, x * sigmoid(1.702f * x))
OP(hardsigmoid, hardsigmoid(x))
OP(hardswish, x * hardsigmoid(x))
OP(leaky_relu, x > 0 ? x : first * x)
OP(clamp, x != x ? x : fminf(fmaxf(x, first), second))
OP(scale, fmaf(x, first, second))
OP(add, x + y)
OP(sub, x - y)
OP(mul, __fmul_rn(x, y))
OP(div, x / y)
OP(maximum, larger(x, y))
OP(swiglu, glu(SWIGLU, x, y))
OP(geglu, glu(GEGLU, x, y))
OP(reglu, glu(REGLU, x, y))
OP(silu_back, x * sigmoid(y) * (1 + y * sigmoid(-y)))
