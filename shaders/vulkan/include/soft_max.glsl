// The softmax of a row of x * attr + other, for the shaders on rows.glsl.
#ifndef SOFT_MAX_GLSL
#define SOFT_MAX_GLSL

#include "rows.glsl"
#include "activations.glsl"

vec4 scores(uint index) {
    vec4 scaled = load_x(index) * p.attr;
    return OTHER == ABSENT ? scaled : scaled + load_other(index);
}

vec4 weights_of(vec4 quad, float peak) {
    vec4 x = quad - soft_max_shift(peak);
    return vec4(exp_of(x.x), exp_of(x.y), exp_of(x.z), exp_of(x.w));
}

vec4 weights(uint index, float peak) { return weights_of(scores(index), peak); }

float largest_of(vec4 x) { return max(max(x.x, x.y), max(x.z, x.w)); }

// A member takes this many quads of a long part at once.
const uint AT_ONCE = 4;

// This member's share of `measure` in one pass, for a part too long to stay in a cache.
void measure_once(inout float peak, inout float total) {
    for (uint first = begin + 4 * member_id(); first < end; first += AT_ONCE * 4 * TEAM) {
        vec4 quads[AT_ONCE];
        [[unroll]] for (uint j = 0; j < AT_ONCE; j++) quads[j] = scores(first + j * 4 * TEAM < end ? first + j * 4 * TEAM : first);
        float lower = peak;
        [[unroll]] for (uint j = 0; j < AT_ONCE; j++) peak = max(peak, largest_of(quads[j]));
        total *= exp_of(lower - soft_max_shift(peak));
        [[unroll]] for (uint j = 0; j < AT_ONCE; j++) {
            total += sum_of(mix(vec4(0), weights_of(quads[j], peak), quad_before(first + j * 4 * TEAM, end)));
        }
    }
}

// The row's largest score, and the sum of its weights. False where there is only a part to measure.
bool measure(out float peak, out float total) {
    peak = -INFINITY, total = 0;
    if (PHASE == APPLY) {
        FOR_PARTS(i) peak = max(peak, partial(i).x);
        peak = team_max(peak);
        FOR_PARTS(i) total += partial(i).y * exp_of(partial(i).x - soft_max_shift(peak));
    } else {
        bool is_long = TEAM > SUBGROUP_SIZE && p.part_len > 8 * AT_ONCE * TEAM;
        if (is_long) measure_once(peak, total);
        else FOR_QUADS(i) peak = max(peak, largest_of(scores(i)));
        float own_peak = peak;
        peak = team_max(peak);
        if (is_long) total *= exp_of(own_peak - soft_max_shift(peak));
        else FOR_QUADS(i) total += sum_of(within(i, weights(i, peak)));
    }
    total = team_sum(total);
    if (PHASE == MEASURE) store_partial(vec2(peak, total));
    return PHASE != MEASURE;
}

#endif
