// The largest value or the mean of each window. A thread takes one window or, where windows are
// large, a subgroup does, its lanes side by side along the window's lines.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "images.glsl"

layout(constant_id = 2) const bool AVERAGES = false;
layout(constant_id = 3) const uint LANES = 1;

float combined(float a, float b) { return AVERAGES ? a + b : larger(a, b); }

void main() {
    uvec4 at;
    if (!thread_point(at)) return;
    uint lane = at.x % LANES;
    at.x /= LANES;
    ivec2 corner = ivec2(at.xy) * p.stride - p.padding;
    uvec2 first = uvec2(max(corner, 0)), end = min(uvec2(corner + p.kernel), p.x_extents.xy);
    float nothing = AVERAGES ? 0.0 : -INFINITY, result = nothing;
    for (uint down = first.y; down < end.y; down++) {
        float line = nothing;
        for (uint across = first.x + lane; across < end.x; across += LANES) {
            line = combined(line, load_x(uvec4(across, down, at.zw)));
        }
        result = combined(result, line);
    }
    [[unroll]] for (uint gap = 1; gap < LANES; gap *= 2) {
        result = combined(result, subgroupShuffleXor(result, gap));
    }
    if (lane == 0) store_y(X, at, AVERAGES ? result / float(p.kernel.x * p.kernel.y) : result);
}
