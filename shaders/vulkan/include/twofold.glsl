// Numbers of about 45 bits on devices without f64: a vec2 whose components add up to the value,
// the second far smaller than the first.
#ifndef TWOFOLD_GLSL
#define TWOFOLD_GLSL

#include "common.glsl"

vec2 exact_sum(float a, float b) {
    precise float sum = a + b, from_b = sum - a;
    precise float error = (a - (sum - from_b)) + (b - from_b);
    return vec2(sum, error);
}

// Halves of 12 bits multiply exactly, whether or not the device has a fused multiply-add.
vec2 exact_product(float a, float b) {
    vec2 high = uintBitsToFloat(floatBitsToUint(vec2(a, b)) & 0xfffff000u);
    precise vec2 low = vec2(a, b) - high;
    precise float product = a * b;
    precise float error = fma(high.x, high.y, -product);
    error = fma(low.x, low.y, fma(low.x, high.y, fma(high.x, low.y, error)));
    return vec2(product, error);
}

vec2 twofold_product(vec2 a, vec2 b) {
    vec2 product = exact_product(a.x, b.x);
    return vec2(product.x, product.y + (a.x * b.y + a.y * b.x));
}

vec2 twofold_quotient(vec2 a, float b) {
    float first = a.x / b;
    vec2 back = exact_product(first, b);
    precise float rest = ((a.x - back.x) - back.y) + a.y;
    return vec2(first, isinf(b) ? 0.0 : rest / b);
}

// Exact below 2^46.
vec2 twofold_of(int64_t n) {
    return exact_sum(float(int(n >> 23)) * 8388608.0, float(int(n) & 0x7fffff));
}

#endif
