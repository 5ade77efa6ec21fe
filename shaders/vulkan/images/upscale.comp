// Resizes images. A thread takes one pixel of the result.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "images.glsl"

layout(constant_id = 2) const bool BILINEAR = false;

float blend(float a, float b, float share) { return a * (1 - share) + b * share; }

void main() {
    uvec4 at;
    if (!thread_point(at)) return;
    precise vec2 place = BILINEAR ? max((vec2(at.xy) + 0.5) * p.scale - 0.5, 0.0) : vec2(at.xy) * p.scale;
    uvec2 last = p.x_extents.xy - 1, low = min(uvec2(place), last), high = min(low + 1, last);
    float value = load_x(uvec4(low, at.zw));
    if (BILINEAR) {
        vec2 share = place - vec2(low);
        float upper = blend(value, load_x(uvec4(high.x, low.y, at.zw)), share.x);
        float lower = blend(load_x(uvec4(low.x, high.y, at.zw)), load_x(uvec4(high, at.zw)), share.x);
        value = blend(upper, lower, share.y);
    }
    store_y(X, at, value);
}
