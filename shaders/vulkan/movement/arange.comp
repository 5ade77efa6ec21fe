// start + i * step, from twofold numbers, rounded once.
#version 460
#extension GL_GOOGLE_include_directive : require
#define PUSHED_PARAMS uint64_t y, count; vec2 start, step;
#include "math.glsl"
#include "twofold.glsl"

void main() {
    uint64_t index = uint64_t(group_id()) * THREADS + gl_LocalInvocationIndex;
    if (index >= p.count) return;
    vec2 offset = index == 0 ? vec2(0) : twofold_product(twofold_of(int64_t(index)), p.step);
    vec2 sum = exact_sum(p.start.x, offset.x);
    precise float value = sum.x + (sum.y + (p.start.y + offset.y));
    F32s(p.y + 4 * index).at[0] = is_finite(sum.x) ? value : sum.x;
}
