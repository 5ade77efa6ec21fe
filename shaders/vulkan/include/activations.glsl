// The activations that both their own ops and fused kernels apply.
#ifndef ACTIVATIONS_GLSL
#define ACTIVATIONS_GLSL

#include "math.glsl"

float relu(float x) { return floatBitsToInt(x) < 0 && !isnan(x) ? 0.0 : x; }

float sigmoid(float x) { return 1 / (1 + exp_of(-x)); }

float silu(float x) { return x * sigmoid(x); }

// (1 + tanh u) / 2 is sigmoid(2u), which does not cancel in the left tail.
float gelu(float x) { return x * sigmoid(x * (1.59576912 + 0.0713548163 * x * x)); }

// A softmax subtracts this from scores whose largest is `peak`, and multiplies their exponentials
// by that. Scores that are all hidden give zeros.
float soft_max_shift(float peak) { return peak == -INFINITY ? 0.0 : peak; }
float soft_max_scale(float total) { return total == 0 ? 0.0 : 1 / total; }

// The standard normal distribution function. Its tail over exp(-x^2 / 2) is fitted by a polynomial
// in t, to a relative 6e-8 for |x| up to 14.
float normal_cdf(float x) {
    const float FIT[] = {-0.0833609171, 0.0697709539, 0.0208516513, 0.0532551945,
                         0.0920808544, 0.100929619, 0.111994964, 0.111687256};
    float t = 1 / (1 + 0.28 * abs(x)), series = 0.0227904502;
    [[unroll]] for (uint i = 0; i < FIT.length(); i++) series = series * t + FIT[i];
    float tail = exp_of(-0.5 * x * x) * t * series;
    return x < 0 ? tail : 1 - tail;
}

// The same to an absolute 1e-7, which is enough for f16: the tail's logarithm is a polynomial.
float short_normal_cdf(float x) {
    const float FIT[] = {1.69986605e-5, -7.74671835e-5, -4.00830025e-4, 0.00740129327,
                         -0.0527170419, -0.459143275, -1.15111129, -1.0};
    float series = -1.02751538e-6;
    [[unroll]] for (uint i = 0; i < FIT.length(); i++) series = series * abs(x) + FIT[i];
    float tail = exp2(series);
    return x < 0 ? tail : 1 - tail;
}

#endif
