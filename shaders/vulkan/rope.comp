// Rotates pairs of values. A thread takes one pair, or two values past `dims`, of a few heads.
//
// With a GAIN it first applies rms_norm and mul to each head, and with IDS it then stores each
// token as set_rows does. The norm needs whole subgroups in a head; each sums that head for itself.
#version 460
#extension GL_GOOGLE_include_directive : require
#define PUSHED_PARAMS \
    uint64_t x, positions, factors, gain, ids, y; \
    uvec3 x_strides; \
    uint position_stride, factor_stride, tokens, heads, width, dims, heads_per_thread, rows; \
    float eps; \
    vec4 frequencies;
#include "quads.glsl"
#include "rope.glsl"

layout(constant_id = 0) const uint X = F32;
layout(constant_id = 1) const uint Y = F32;
layout(constant_id = 2) const bool HALVES = false;
layout(constant_id = 3) const uint POSITIONS = I32;
layout(constant_id = 4) const uint FACTORS = ABSENT;
layout(constant_id = 5) const uint GAIN = ABSENT;
layout(constant_id = 6) const uint IDS = ABSENT;

vec2 load_pair(uint dtype, Row row, uvec2 columns) {
    return vec2(load_float(dtype, address_in(row, columns.x)),
                load_float(dtype, address_in(row, columns.y)));
}

// The pair, normalised if there is a gain.
vec2 load_x(Row head, uvec2 columns) {
    vec2 pair = load_pair(X, head, columns);
    if (GAIN == ABSENT) return pair;
    float squares = 0;
    for (uint i = 4 * gl_SubgroupInvocationID; i < p.width; i += 4 * SUBGROUP_SIZE) {
        vec4 quad = load_quad(X, true, head, i, p.width);
        squares += dot(quad, quad);
    }
    return pair * inversesqrt(subgroupAdd(squares) / float(p.width) + p.eps);
}

void main() {
    uint pairs = ceil_div(p.width, 2), turning = p.dims / 2;
    uint lanes = GAIN == ABSENT ? pairs : ceil_div(pairs, SUBGROUP_SIZE) * SUBGROUP_SIZE;
    Walk walk = Walk(uvec4(lanes, ceil_div(p.heads, p.heads_per_thread), p.tokens, 1), 0);
    uvec4 at;
    if (!point_of(walk, group_id() * THREADS + thread_id(), at)) return;
    uint pair = at.x, head = at.y * p.heads_per_thread, token = at.z;
    uint last_head = min(head + p.heads_per_thread, p.heads) - 1;
    bool turns = pair < turning;
    uvec2 columns = min(2 * pair + uvec2(0, 1), p.width - 1);
    if (HALVES && turns) columns = pair + uvec2(0, turning);

    // Every load is asked for before the first is waited for.
    int64_t position = load_int(POSITIONS, p.positions + uint64_t(token) * p.position_stride);
    int64_t row = int64_t(token);
    if (IDS != ABSENT) row = load_int(IDS, p.ids + uint64_t(token) * element_size(IDS));
    Row factors = Row(p.factors, p.factor_stride);
    float factor = 1;
    if (FACTORS != ABSENT && turns) factor = load_float(FACTORS, address_in(factors, pair));
    vec2 gain = vec2(1);
    if (GAIN != ABSENT) gain = load_pair(GAIN, Row(p.gain, element_size(GAIN)), columns);
    Row x = row_of(View(unpack32(p.x), p.x_strides.zyxx), uvec4(0, head, token, 0));
    vec2 values = load_x(x, columns);
    vec2 rotation = rope_cos_sin(p.frequencies, pair, position, factor);

    if (IDS != ABSENT && uint64_t(row) >= p.rows) {
        if (row != -1) report_bad_index();
        return;
    }
    Row y = Row(p.y, element_size(Y));
    y.start += (uint64_t(row) * p.heads + head) * p.width * y.stride;
    while (true) {
        values = turns ? rotated(values * gain, rotation) : values * gain;
        if (pair < pairs) {
            store_float(Y, address_in(y, columns.x), values.x);
            store_float(Y, address_in(y, columns.y), values.y);
        }
        if (head++ == last_head) break;
        x.start += p.x_strides.y;
        y.start += uint64_t(p.width) * y.stride;
        values = load_x(x, columns);
    }
}
