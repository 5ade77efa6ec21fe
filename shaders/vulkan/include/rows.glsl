// What the row kernels share. A team takes a row, or one part of a long one, four values a member:
//
//     | member 0 | member 1 | ... | member 0 | ... || member 0 | ...
//     |<-------------- part 0 ------------------->||<-- part 1 --
//
// Rows in parts take two dispatches. MEASURE leaves two words for each part in `partials`, and
// APPLY combines those of its row. A WHOLE row does both at once.
#ifndef ROWS_GLSL
#define ROWS_GLSL

#define PUSHED_PARAMS \
    View x, other, y; Walk walk; uint len; uint64_t partials; uint part_len; float attr;
#include "quads.glsl"
#include "math.glsl"
#include "team.glsl"

const uint WHOLE = 0, MEASURE = 1, APPLY = 2;

layout(constant_id = 1) const uint PHASE = WHOLE;
layout(constant_id = 2) const bool ALIGNED = false;
layout(constant_id = 3) const uint X = F32;
layout(constant_id = 4) const uint OTHER = ABSENT;  // the dtype of a mask, a gain or a factor

// This team's rows, and the indices of its part.
Row x_row, other_row, y_row;
uint part, begin, end;

bool find_part() {
    uvec4 at;
    if (!point_of(p.walk, team_id(), at)) return false;
    x_row = row_of(p.x, at);
    other_row = row_of(p.other, at);
    y_row = row_of(p.y, at);
    part = PHASE == WHOLE ? 0 : at.x;
    begin = part * p.part_len;
    end = begin + min(p.part_len, p.len - begin);
    return true;
}

#define FOR_QUADS(i) for (uint i = begin + 4 * member_id(); i < end; i += 4 * TEAM)
#define FOR_PARTS(i) for (uint i = member_id(); i < p.walk.extents.x; i += TEAM)

vec4 load_x(uint index) { return load_quad(X, ALIGNED, x_row, index, end); }
vec4 load_other(uint index) { return load_quad(OTHER, ALIGNED, other_row, index, end); }
void store_y(uint index, vec4 quad) { store_quad(X, ALIGNED, y_row, index, end, quad); }

// The quad at `index`, with zeros past the end.
vec4 within(uint index, vec4 quad) {
    return ALIGNED ? quad : mix(vec4(0), quad, quad_before(index, end));
}

// The sum of this team's part.
float part_sum() {
    vec4 sums = vec4(0);
    FOR_QUADS(i) sums += within(i, load_x(i));
    return team_sum(sum_of(sums));
}

void store_partial_bits(uvec2 bits) {
    if (member_id() == 0) U32x2s(p.partials).at[team_id()] = bits;
}

void store_partial(vec2 pair) { store_partial_bits(floatBitsToUint(pair)); }

uvec2 partial_bits(uint index) { return U32x2s(p.partials).at[team_id() - part + index]; }
vec2 partial(uint index) { return uintBitsToFloat(partial_bits(index)); }

// The sum of the first words of the first `count` parts.
float partial_sum(uint count) {
    float sum = 0;
    FOR_PARTS(i) sum += i < count ? partial(i).x : 0.0;
    return team_sum(sum);
}

#endif
