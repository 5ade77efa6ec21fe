// Adds to each row the bias that its id names. A thread takes four values.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "quads.glsl"

layout(constant_id = 0) const uint X = F32;
layout(constant_id = 1) const uint BIAS = F32;
layout(constant_id = 2) const uint IDS = I32;
layout(constant_id = 3) const bool ALIGNED = false;

PARAMS {
    View x, biases, ids, y;
    Walk walk;
    uint len;
    uint64_t experts, bias_bytes;
} p;

void main() {
    uvec4 at;
    if (!thread_point(p.walk, at)) return;
    uint64_t id = uint64_t(load_int(IDS, row_of(p.ids, at).start));
    if (id >= p.experts) {
        report_bad_index();
        return;
    }
    Row bias = row_of(p.biases, at);
    bias.start += id * p.bias_bytes;
    uint index = 4 * at.x;
    vec4 x = load_quad(X, ALIGNED, row_of(p.x, at), index, p.len);
    vec4 sum = x + load_quad(BIAS, ALIGNED, bias, index, p.len);
    store_quad(X, ALIGNED, row_of(p.y, at), index, p.len, sum);
}
