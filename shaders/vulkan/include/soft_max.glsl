// The softmax of a row of x * attr + other, for the shaders on rows.glsl.
#ifndef SOFT_MAX_GLSL
#define SOFT_MAX_GLSL

#include "rows.glsl"
#include "activations.glsl"

vec4 scores(uint index) {
    vec4 scaled = load_x(index) * p.attr;
    return OTHER == ABSENT ? scaled : scaled + load_other(index);
}

vec4 weights(uint index, float peak) {
    vec4 x = scores(index) - soft_max_shift(peak);
    return vec4(exp_of(x.x), exp_of(x.y), exp_of(x.z), exp_of(x.w));
}

// The row's largest score, and the sum of its weights. False where there is only a part to measure.
bool measure(out float peak, out float total) {
    peak = -INFINITY, total = 0;
    if (PHASE == APPLY) {
        FOR_PARTS(i) peak = max(peak, partial(i).x);
        peak = team_max(peak);
        FOR_PARTS(i) total += partial(i).y * exp_of(partial(i).x - soft_max_shift(peak));
    } else {
        FOR_QUADS(i) {
            vec4 x = scores(i);
            peak = max(peak, max(max(x.x, x.y), max(x.z, x.w)));
        }
        peak = team_max(peak);
        FOR_QUADS(i) total += sum_of(within(i, weights(i, peak)));
    }
    total = team_sum(total);
    if (PHASE == MEASURE) store_partial(vec2(peak, total));
    return PHASE != MEASURE;
}

#endif
