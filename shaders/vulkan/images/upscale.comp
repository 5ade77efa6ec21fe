// Resizes images. A thread takes one pixel of the result.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "images.glsl"

layout(constant_id = 2) const bool BILINEAR = false;

vec2 blend(vec2 a, vec2 b, float share) { return a * (1 - share) + b * share; }

void main() {
    uvec4 at;
    if (!thread_point(at)) return;
    precise vec2 place =
        BILINEAR ? max((vec2(at.xy) + 0.5) * p.scale - 0.5, 0.0) : vec2(at.xy) * p.scale;
    uvec2 last = p.x_extents.xy - 1, low = min(uvec2(place), last), high = min(low + 1, last);
    float value = load_x(uvec4(low, at.zw));
    if (BILINEAR) {
        vec2 share = place - vec2(low);
        vec2 left = vec2(value, load_x(uvec4(low.x, high.y, at.zw)));
        vec2 right = vec2(load_x(uvec4(high.x, low.y, at.zw)), load_x(uvec4(high, at.zw)));
        vec2 lines = blend(left, right, share.x);
        value = blend(lines.xx, lines.yy, share.y).x;
    }
    store_y(X, at, value);
}
