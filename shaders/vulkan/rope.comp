// Rotates pairs of values. A thread takes one pair, or two values past `dims`, of a few heads.
#version 460
#extension GL_GOOGLE_include_directive : require
#define PUSHED_PARAMS \
    uint64_t x, positions, factors, y; uvec3 x_strides; uint position_stride, factor_stride; \
    uint tokens, heads, width, dims, heads_per_thread; vec4 frequencies;
#include "quads.glsl"
#include "rope.glsl"

layout(constant_id = 0) const uint X = F32;
layout(constant_id = 1) const uint POSITIONS = I32;
layout(constant_id = 2) const uint FACTORS = ABSENT;
layout(constant_id = 3) const bool HALVES = false;

void main() {
    uvec4 at;
    uvec4 extents = uvec4(ceil_div(p.width, 2), ceil_div(p.heads, p.heads_per_thread), p.tokens, 1);
    if (!thread_point(Walk(extents, 0), at)) return;
    uint pair = at.x, token = at.z, pairs = p.dims / 2;
    bool turns = pair < pairs;
    uvec2 columns = HALVES && turns ? pair + uvec2(0, pairs) : min(2 * pair + uvec2(0, 1), p.width - 1);

    // The first values are asked for before the angle is worked out.
    uint head = at.y * p.heads_per_thread, last_head = min(head + p.heads_per_thread, p.heads) - 1;
    Row x = Row(p.x + uint64_t(token) * p.x_strides.x + uint64_t(head) * p.x_strides.y, p.x_strides.z);
    Row y = Row(p.y + (uint64_t(token) * p.heads + head) * p.width * element_size(X), element_size(X));
    vec2 values = vec2(load_float(X, address_in(x, columns.x)), load_float(X, address_in(x, columns.y)));
    int64_t position = load_int(POSITIONS, p.positions + uint64_t(token) * p.position_stride);
    float factor = FACTORS != ABSENT && turns ? load_float(FACTORS, p.factors + uint64_t(pair) * p.factor_stride) : 1.0;
    vec2 rotation = rope_cos_sin(p.frequencies, pair, position, factor);

    while (true) {
        if (turns) values = rotated(values, rotation);
        store_float(X, address_in(y, columns.x), values.x);
        store_float(X, address_in(y, columns.y), values.y);
        if (head++ == last_head) break;
        x.start += p.x_strides.y;
        y.start += uint64_t(p.width) * y.stride;
        values = vec2(load_float(X, address_in(x, columns.x)), load_float(X, address_in(x, columns.y)));
    }
}
