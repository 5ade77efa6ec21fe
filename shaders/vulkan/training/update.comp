// A step of SGD or of AdamW. A thread updates WIDTH parameters and their moments: 1 at any strides,
// or 4 that are dense and aligned.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "quads.glsl"
#include "math.glsl"

layout(constant_id = 0) const uint GRAD = F32;
layout(constant_id = 1) const uint STEP = ABSENT;  // the dtype of AdamW's count
layout(constant_id = 2) const uint WIDTH = 1;

PARAMS {
    View grad, param;
    Walk walk;
    float weight_decay;
    // The moments lie as the parameters do from `first_param` on.
    uint64_t rate, factor, first_param, mean, variance, step;
    // For the mean and the variance: beta, 1 - beta, and log(beta).
    vec2 old, fresh, logarithms;
    float eps;
} p;

vec4 load(uint dtype, uint64_t address) { return WIDTH == 4 ? load_dense_quad(dtype, address) : vec4(load_float(dtype, address)); }

void store(uint64_t address, vec4 values) {
    if (WIDTH == 4) F32x4s(address).at[0] = values;
    else F32s(address).at[0] = values.x;
}

void main() {
    uvec4 at;
    if (!thread_point(p.walk, at)) return;
    uint64_t param = address_of(p.param, at), offset = param - p.first_param;
    float rate = F32s(p.rate).at[0];
    vec4 value = load(F32, param), change = load(GRAD, address_of(p.grad, at)) * float_or(p.factor, 1);
    if (STEP != ABSENT) {
        vec2 powers = p.logarithms * float(load_int(STEP, p.step));
        vec4 mean = p.old.x * load(F32, p.mean + offset) + p.fresh.x * change;
        vec4 variance = p.old.y * load(F32, p.variance + offset) + p.fresh.y * (change * change);
        store(p.mean + offset, mean);
        store(p.variance + offset, variance);
        change = mean / -exp_minus_one(powers.x) / (sqrt(variance / -exp_minus_one(powers.y)) + p.eps);
    }
    store(param, value - rate * (change + p.weight_decay * value));
}
