// Every unary and binary op. A thread maps WIDTH values: 1 at any strides, or 4 or 8 that are dense
// and aligned, except that an input that *repeats* has one value for them all. In a long, flat
// walk it takes several such STEPS, so that enough loads are on their way while it computes.
#version 460
#extension GL_GOOGLE_include_directive : require
#define PUSHED_PARAMS View a, b, y; Walk walk; vec2 attrs; uint a_repeats, b_repeats;
#include "quads.glsl"

layout(constant_id = 0) const uint FUNCTION = 0;
layout(constant_id = 1) const uint A = F32;  // and the result's dtype
layout(constant_id = 2) const uint B = ABSENT;
layout(constant_id = 3) const uint WIDTH = 1;
layout(constant_id = 4) const uint STEPS = 1;

// kernels/elementwise.rs has the same numbers.
const uint ABS = 0, SGN = 1, NEG = 2, STEP = 3, RELU = 4, ELU = 5, TANH = 6, SIGMOID = 7, SILU = 8,
           SOFTPLUS = 9, EXP = 10, LOG = 11, SQR = 12, SQRT = 13, SIN = 14, COS = 15, FLOOR = 16,
           CEIL = 17, ROUND = 18, TRUNC = 19, GELU = 20, GELU_ERF = 21, GELU_QUICK = 22,
           HARDSIGMOID = 23, HARDSWISH = 24, LEAKY_RELU = 25, CLAMP = 26, SCALE = 27;
const uint ADD = 0, SUB = 1, MUL = 2, DIV = 3, MAXIMUM = 4, SWIGLU = 5, GEGLU = 6, REGLU = 7,
           SILU_BACK = 8;

// exp itself keeps the exact form, since its result carries all of its argument's rounding.
#define NARROW_RESULTS (A != F32 && FUNCTION != EXP)
#include "activations.glsl"

float hardsigmoid(float x) { return isnan(x) ? x : clamp((x + 3) * (1.0 / 6), 0, 1); }

// A device may take subnormals for zeros, so these go by the bits. No f16 is a subnormal f32.
bool is_subnormal(float x) { return A != F16 && magnitude_bits(x) - 1 < 0x7fffffu; }
float sign_of(float x) { return isnan(x) ? x : magnitude_bits(x) == 0 ? 0.0 : with_sign(1, x); }
float unflushed(float x) { return is_subnormal(x) ? with_sign(0.5, x) : x; }

float square_root(float x) {
    if (unflushed(x) < 0) return NAN;
    return is_subnormal(x) ? sqrt(float(2 * magnitude_bits(x))) * power_of_two(-75) : sqrt(x);
}

float unary(float x) {
    switch (FUNCTION) {
    case ABS: return uintBitsToFloat(magnitude_bits(x));
    case SGN: return sign_of(x);
    case NEG: return negated(x);
    case STEP: return relu(sign_of(x));
    case RELU: return relu(x);
    case ELU: return x > 0 ? x : exp_minus_one(x);
    case TANH: return tanh_of(x);
    case SIGMOID: return sigmoid(x);
    case SILU: return silu(x);
    case SOFTPLUS: return relu(x) + log_one_plus(exp_of(-abs(x)));
    case EXP: return exp_of(x);
    case LOG: return log_of(x);
    case SQR: return x * x;
    case SQRT: return square_root(x);
    case SIN: return A == F16 ? short_sine(x, 0) : cos_sin(x).y;
    case COS: return A == F16 ? short_sine(x, 0.5) : cos_sin(x).x;
    case FLOOR: return floor(unflushed(x));
    case CEIL: return ceil(unflushed(x));
    case ROUND: return round_away(x);
    case TRUNC: return trunc(x);
    case GELU: return gelu(x);
    case GELU_ERF: return x * (A == F16 ? short_normal_cdf(x) : normal_cdf(x));
    case GELU_QUICK: return x * sigmoid(1.702 * x);
    case HARDSIGMOID: return hardsigmoid(x);
    case HARDSWISH: return x * hardsigmoid(x);
    case LEAKY_RELU: return x > 0 ? x : p.attrs.x * x;
    case CLAMP: return smaller(larger(x, p.attrs.x), p.attrs.y);
    default: return x * p.attrs.x + p.attrs.y;  // SCALE
    }
}

float binary(float a, float b) {
    switch (FUNCTION) {
    case ADD: return a + b;
    case SUB: return a - b;
    case MUL: return a * b;
    case DIV: return divide(a, b);
    case MAXIMUM: return larger(a, b);
    case SWIGLU: return silu(a) * b;
    case GEGLU: return gelu(a) * b;
    case REGLU: return relu(a) * b;
    default: return a * sigmoid(b) * (1 + b * sigmoid(-b));  // SILU_BACK
    }
}

// Only dtypes of 16 bits come 8 at a time.
mat2x4 load(uint dtype, uint64_t address, uint repeats) {
    if (WIDTH == 1 || (B != ABSENT && repeats != 0)) {
        vec4 same = vec4(load_float(dtype, address));
        return mat2x4(same, same);
    }
    if (WIDTH == 4) return mat2x4(load_dense_quad(dtype, address), vec4(0));
    uvec4 words = U32x4s(address).at[0];
    return mat2x4(unpack_quad(dtype, words.xy), unpack_quad(dtype, words.zw));
}

void store_mapped(uint64_t address, mat2x4 y, mat2x4 b) {
    [[unroll]] for (uint i = 0; i < WIDTH; i++) {
        if (B == ABSENT) y[i / 4][i % 4] = unary(y[i / 4][i % 4]);
        else y[i / 4][i % 4] = binary(y[i / 4][i % 4], b[i / 4][i % 4]);
    }
    if (WIDTH == 1) store_float(A, address, y[0].x);
    else if (WIDTH == 4) store_dense_quad(A, address, y[0]);
    else U32x4s(address).at[0] = uvec4(pack_quad(A, y[0]), pack_quad(A, y[1]));
}

// A unary op along one axis. Steps past its end repeat the last load.
void map_flat() {
    uint first = group_id() * (STEPS * THREADS) + gl_LocalInvocationIndex, count = p.walk.extents.x;
    mat2x4 x[STEPS];
    [[unroll]] for (uint i = 0; i < STEPS; i++) {
        x[i] = load(A, address_of(p.a, uvec4(min(first + i * THREADS, count - 1), 0, 0, 0)), 0);
    }
    [[unroll]] for (uint i = 0; i < STEPS; i++) {
        uint step = first + i * THREADS;
        if (step < count) store_mapped(address_of(p.y, uvec4(step, 0, 0, 0)), x[i], x[i]);
    }
}

void main() {
    uvec4 at;
    if (STEPS > 1) {
        map_flat();
    } else if (thread_point(p.walk, at)) {
        mat2x4 a = load(A, address_of(p.a, at), p.a_repeats);
        store_mapped(address_of(p.y, at), a, B == ABSENT ? a : load(B, address_of(p.b, at), p.b_repeats));
    }
}
