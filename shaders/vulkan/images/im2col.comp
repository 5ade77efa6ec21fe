// Lays out each window as a row. A thread takes one place in RUN windows that lie side by side.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "images.glsl"

layout(constant_id = 2) const uint RUN = 8;

void main() {
    uvec4 at;
    if (!thread_point(at)) return;
    uvec2 kernel = uvec2(p.kernel);
    uint line = at.x / kernel.x, channel = line / kernel.y;
    ivec2 tap = ivec2(at.x - line * kernel.x, line - channel * kernel.y);
    at.y *= RUN;
    ivec2 first = ivec2(at.yz) * p.stride - p.padding + tap * p.dilation;
    float values[RUN];
    [[unroll]] for (uint i = 0; i < RUN; i++) {
        uvec2 pixel = uvec2(first.x + int(i) * p.stride.x, first.y);
        bool is_inside = all(lessThan(pixel, p.x_extents.xy));
        values[i] = is_inside ? load_x(uvec4(pixel, channel, at.w)) : 0.0;
    }
    [[unroll]] for (uint i = 0; i < RUN; i++) {
        if (at.y + i < p.y_extents.y) store_y(X, at + uvec4(0, i, 0, 0), values[i]);
    }
}
