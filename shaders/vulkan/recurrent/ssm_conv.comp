// A depthwise convolution along time. A thread takes one result.
#version 460
#extension GL_GOOGLE_include_directive : require
#define PUSHED_PARAMS View x, w, y; Walk walk; uint taps, x_stride, w_stride;
#include "quads.glsl"

layout(constant_id = 0) const uint X = F32;
layout(constant_id = 1) const uint W = F32;

void main() {
    uvec4 at;
    if (!thread_point(p.walk, at)) return;
    Row x = Row(address_of(p.x, at), p.x_stride), w = Row(address_of(p.w, at), p.w_stride);
    float sum = 0;
    for (uint tap = 0; tap < p.taps; tap += 4) {
        vec4 products = load_quad(X, false, x, tap, p.taps) * load_quad(W, false, w, tap, p.taps);
        sum += sum_of(mix(vec4(0), products, quad_before(tap, p.taps)));
    }
    F32s(address_of(p.y, at)).at[0] = sum;
}
