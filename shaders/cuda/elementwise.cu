// The unary and binary ops; FUNCTION names one of those below. With VECTORS a step is eight values,
// and an operand that does not move along them is read once.
#include "math.cuh"

#define OP(NAME, VALUE) DEVICE float op_##NAME(float x, float y, float first, float second) { return VALUE; }
DEVICE float hardsigmoid(float x) { return x <= -3 ? 0 : x >= 3 ? 1 : (x + 3) * (1 / 6.0f); }

OP(abs, fabsf(x))
OP(sgn, x > 0 ? 1 : x < 0 ? -1 : x)
OP(neg, -x)
OP(step, x > 0 ? 1 : x <= 0 ? 0 : x)
OP(relu, relu(x))
OP(elu, x > 0 ? x : expm1f(x))
OP(tanh, tanhf(x))
OP(sigmoid, sigmoid(x))
OP(silu, silu(x))
OP(softplus, relu(x) + log1pf(expf(-fabsf(x))))
OP(exp, expf(x))
OP(log, logf(x))
OP(sqr, x * x)
OP(sqrt, sqrtf(x))
OP(sin, sinf(x))
OP(cos, cosf(x))
OP(floor, floorf(x))
OP(ceil, ceilf(x))
OP(round, roundf(x))
OP(trunc, truncf(x))
OP(gelu, gelu(x))
OP(gelu_erf, x / 2 * (1 + erff(0.70710678f * x)))
OP(gelu_quick, x * sigmoid(1.702f * x))
OP(hardsigmoid, hardsigmoid(x))
OP(hardswish, x * hardsigmoid(x))
OP(leaky_relu, x > 0 ? x : first * x)
OP(clamp, x != x ? x : fminf(fmaxf(x, first), second))
OP(scale, fmaf(x, first, second))
OP(add, x + y)
OP(sub, x - y)
OP(mul, x * y)
OP(div, x / y)
OP(maximum, larger(x, y))
OP(swiglu, glu(SWIGLU, x, y))
OP(geglu, glu(GEGLU, x, y))
OP(reglu, glu(REGLU, x, y))
OP(silu_back, x * sigmoid(y) * (1 + y * sigmoid(-y)))

DEVICE void read(u32 dtype, const char* at, bool repeats, float (&values)[8]) {
    if (BINARY && repeats) {
        float value = load(dtype, at);
        UNROLL for (int i = 0; i < 8; i++) values[i] = value;
    } else {
        load_eight(dtype, at, values);
    }
}

DEVICE void run(const Params& p) {
    await_inputs(p);
    u64 at[3];
    if (!VECTORS) {
        if (thread_number() >= p.walk.steps) return;
        locate(p.walk, thread_number(), at);
        float x = load(A_DTYPE, p.a.start + at[0]), y = BINARY ? load(B_DTYPE, p.b.start + at[1]) : 0;
        return store(A_DTYPE, p.out + at[2], FUNCTION(x, y, p.first, p.second));
    }
    // Two steps a thread keep enough loads in flight.
    float x[2][8], y[2][8] = {};
    u64 targets[2], first_step = 2ull * blockIdx.x * blockDim.x + threadIdx.x;
    UNROLL for (int i = 0; i < 2; i++) {
        locate(p.walk, min(first_step + i * blockDim.x, p.walk.steps - 1), at);
        read(A_DTYPE, p.a.start + at[0], p.a_repeats, x[i]);
        if (BINARY) read(B_DTYPE, p.b.start + at[1], p.b_repeats, y[i]);
        targets[i] = at[2];
    }
    UNROLL for (int i = 0; i < 2; i++) {
        UNROLL for (int j = 0; j < 8; j++) x[i][j] = FUNCTION(x[i][j], y[i][j], p.first, p.second);
        if (first_step + i * blockDim.x < p.walk.steps) store_eight(A_DTYPE, p.out + targets[i], x[i]);
    }
}
