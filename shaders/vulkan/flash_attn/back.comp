// The gradients of attention. A subgroup holds one row in registers, and passes the rows that it
// meets: a query its keys, for dq; or a key its queries, for dk and dv. Each weight is computed
// anew from `lse`, so nothing of size T x S is stored.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "quads.glsl"
#include "math.glsl"
#include "team.glsl"

layout(constant_id = 1) const bool HOLDS_KEYS = false;
layout(constant_id = 2) const uint QUADS = 1;  // of a row, for each member
layout(constant_id = 3) const uint FLOATS = ANY;

// Each view's axes are (value, token, head).
const uint GRAD = 0, Q = 1, K = 2, V = 3, LSE = 4, DELTA = 5, MASK = 6, RANGES = 7;

PARAMS {
    View views[8];
    uint dtypes[8];
    uint64_t dq_or_dk, dv;
    uint tokens, heads, keys, groups, depth, width;
    float scale, softcap;
} p;

#define EACH_QUAD(i) [[unroll]] for (uint i = 0; i < QUADS; i++)

uint column_of(uint quad) { return 4 * (quad * TEAM + member_id()); }
uint64_t place(uint view, uint index, uint token, uint head) {
    return address_of(p.views[view], uvec4(index, token, head, 0));
}

// With zeros past `len`.
vec4 quad_of(uint dtype, Row row, uint column, uint len) {
    return mix(vec4(0), len == 0 ? vec4(0) : load_quad(dtype, false, row, column, len), quad_before(column, len));
}

void load_row(uint view, uint token, uint head, uint len, out vec4 quads[QUADS]) {
    Row row = row_of(p.views[view], uvec4(0, token, head, 0));
    // Unrolled, the choice among dtypes takes drivers long to compile.
    if (FLOATS == ANY) [[dont_unroll]] for (uint i = 0; i < QUADS; i++) quads[i] = quad_of(p.dtypes[view], row, column_of(i), len);
    else EACH_QUAD(i) quads[i] = quad_of(FLOATS, row, column_of(i), len);
}

void store_row(uint64_t results, uint len, vec4 quads[QUADS]) {
    Row row = Row(results + 4ul * team_id() * len, 4);
    EACH_QUAD(i) store_quad(F32, false, row, column_of(i), len, quads[i]);
}

uvec2 range_of(uint token) {
    if (p.dtypes[RANGES] == ABSENT) return uvec2(0, p.keys);
    uint64_t start = load_int(p.dtypes[RANGES], place(RANGES, 0, token, 0));
    uint64_t end = load_int(p.dtypes[RANGES], place(RANGES, 1, token, 0));
    if (start <= p.keys && end <= p.keys) return uvec2(start, end);
    report_bad_index();
    return uvec2(0);
}

float mask_of(uint token, uint key) {
    return p.dtypes[MASK] == ABSENT ? 0.0 : load_float(p.dtypes[MASK], place(MASK, key, token, 0));
}

vec4 grad[QUADS], q[QUADS], k[QUADS], v[QUADS];
float lse, delta;

void load_query(uint token, uint head) {
    load_row(GRAD, token, head, p.width, grad);
    load_row(Q, token, head, p.depth, q);
    lse = F32s(place(LSE, 0, token, head)).at[0];
    delta = F32s(place(DELTA, 0, token, head)).at[0];
}

void load_key(uint key, uint group) {
    load_row(K, key, group, p.depth, k);
    load_row(V, key, group, p.width, v);
}

// The loaded key's weight for the loaded query, and the gradient of their dot product.
vec2 weight_and_slope(float mask) {
    vec2 dots = vec2(0);
    EACH_QUAD(i) dots += vec2(dot(q[i], k[i]), dot(grad[i], v[i]));
    dots = team_sum(dots);
    float score = p.scale * dots.x, slope = p.scale;
    if (p.softcap != 0) {
        float squashed = tanh_of(score / p.softcap);
        score = p.softcap * squashed;
        slope *= 1 - squashed * squashed;
    }
    float weight = exp_of(score + mask - lse);
    return vec2(weight, slope * weight * (dots.y - delta));
}

void pass_keys(uint token, uint head) {
    vec4 dq[QUADS];
    EACH_QUAD(i) dq[i] = vec4(0);
    load_query(token, head);
    uvec2 range = range_of(token);
    for (uint key = range.x; key < range.y; key++) {
        float mask = mask_of(token, key);
        if (mask == -INFINITY) continue;
        load_key(key, head / (p.heads / p.groups));
        float slope = weight_and_slope(mask).y;
        EACH_QUAD(i) dq[i] += slope * k[i];
    }
    store_row(p.dq_or_dk, p.depth, dq);
}

void pass_queries(uint key, uint group) {
    vec4 dk[QUADS], dv[QUADS];
    EACH_QUAD(i) dk[i] = dv[i] = vec4(0);
    load_key(key, group);
    uint sharers = p.heads / p.groups;
    for (uint token = 0; token < p.tokens; token++) {
        uvec2 range = range_of(token);
        float mask = mask_of(token, key);
        if (key < range.x || key >= range.y || mask == -INFINITY) continue;
        for (uint head = group * sharers; head < (group + 1) * sharers; head++) {
            load_query(token, head);
            vec2 factors = weight_and_slope(mask);
            EACH_QUAD(i) dv[i] += factors.x * grad[i], dk[i] += factors.y * q[i];
        }
    }
    store_row(p.dq_or_dk, p.depth, dk);
    store_row(p.dv, p.width, dv);
}

void main() {
    uint row = team_id();
    if (HOLDS_KEYS && row < p.keys * p.groups) pass_queries(row / p.groups, row % p.groups);
    if (!HOLDS_KEYS && row < p.tokens * p.heads) pass_keys(row / p.heads, row % p.heads);
}
