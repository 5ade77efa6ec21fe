// The gradient of pooling. A thread takes one pixel of x, and sums its part in the windows over it.
#version 460
#extension GL_GOOGLE_include_directive : require
#define MORE_PARAMS uint64_t grad, grad_strides[4]; uvec2 windows;
#include "images.glsl"

layout(constant_id = 2) const bool AVERAGES = false;
layout(constant_id = 3) const uint GRAD = F32;

// Whether the pixel is the window's first largest value, or its last NaN.
bool wins(uvec4 at, uvec2 window) {
    ivec2 corner = ivec2(window) * p.stride - p.padding;
    uvec2 first = uvec2(max(corner, 0)), end = min(uvec2(corner + p.kernel), p.x_extents.xy);
    uvec2 winner = first;
    float best = -INFINITY;
    for (uint down = first.y; down < end.y; down++) {
        for (uint across = first.x; across < end.x; across++) {
            float value = load_x(uvec4(across, down, at.zw));
            if (isnan(value) || value > best) best = value, winner = uvec2(across, down);
        }
    }
    return winner == at.xy;
}

void main() {
    uvec4 at;
    if (!thread_point(at)) return;
    uvec2 stride = uvec2(p.stride), padded = at.xy + uvec2(p.padding), reach = uvec2(p.kernel) - 1;
    uvec2 first = (max(padded, reach) - reach + stride - 1) / stride;
    uvec2 end = min(padded / stride + 1, p.windows);
    uint64_t image = p.grad + at.z * p.grad_strides[2] + at.w * p.grad_strides[3];
    float sum = 0;
    for (uint down = first.y; down < end.y; down++) {
        for (uint across = first.x; across < end.x; across++) {
            if (!AVERAGES && !wins(at, uvec2(across, down))) continue;
            sum += load_float(GRAD, image + across * p.grad_strides[0] + down * p.grad_strides[1]);
        }
    }
    store_y(F32, at, AVERAGES ? sum / float(p.kernel.x * p.kernel.y) : sum);
}
