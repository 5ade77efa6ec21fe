// A step of SGD or of AdamW. A thread updates one parameter, and its moments.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "quads.glsl"
#include "math.glsl"

layout(constant_id = 0) const uint GRAD = F32;
layout(constant_id = 1) const uint STEP = ABSENT;  // the dtype of AdamW's count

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

void main() {
    uvec4 at;
    if (!thread_point(p.walk, at)) return;
    uint64_t param = address_of(p.param, at), offset = param - p.first_param;
    float rate = F32s(p.rate).at[0], change = load_float(GRAD, address_of(p.grad, at));
    change *= float_or(p.factor, 1);
    if (STEP != ABSENT) {
        F32s mean = F32s(p.mean + offset), variance = F32s(p.variance + offset);
        vec2 moments = p.old * vec2(mean.at[0], variance.at[0]) + p.fresh * vec2(change, change * change);
        mean.at[0] = moments.x;
        variance.at[0] = moments.y;
        vec2 powers = p.logarithms * float(load_int(STEP, p.step));
        moments /= -vec2(exp_minus_one(powers.x), exp_minus_one(powers.y));
        change = moments.x / (sqrt(moments.y) + p.eps);
    }
    float value = F32s(param).at[0];
    F32s(param).at[0] = value - rate * (change + p.weight_decay * value);
}
