// Copies keys or values into the rows of f16 that the matrix tiers read, so that they are decoded
// once and not for each block of queries. A workgroup takes KEYS keys of one head, unless no range
// reaches them.
//
// What f16 cannot hold becomes NaN, so the blocks that read it are computed again: see block.glsl.
#version 460
#extension GL_GOOGLE_include_directive : require
#define PUSHED_PARAMS \
    uint64_t source, head_pitch, ranges, halves; \
    uint row_pitch, step, keys, len, tokens, range_pitch, range_step, range_type;
#include "operand.glsl"

layout(constant_id = 0) const uint DTYPE = Q8_0;
layout(constant_id = 1) const uint ACCESS = STRIDED;
layout(constant_id = 2) const uint KEYS = 32;

const float LARGEST_F16 = 65504, LEAST_NORMAL_F16 = 1.0 / 16384;

// The hull of all ranges, since a block of queries reads the hull of its own.
shared uint any_first, any_end;

void main() {
    uint groups_per_head = ceil_div(p.keys, KEYS), head = group_id() / groups_per_head;
    uint first = group_id() % groups_per_head * KEYS, end = min(first + KEYS, p.keys);
    if (p.ranges != 0) {
        if (gl_LocalInvocationIndex == 0) {
            any_first = p.keys;
            any_end = 0;
        }
        barrier();
        uvec2 hull = uvec2(p.keys, 0);
        for (uint token = gl_LocalInvocationIndex; token < p.tokens; token += THREADS) {
            uint64_t range = p.ranges + uint64_t(token) * p.range_pitch;
            uvec2 ends = uvec2(load_int(p.range_type, range), load_int(p.range_type, range + p.range_step));
            if (ends.x < ends.y) hull = uvec2(min(hull.x, ends.x), max(hull.y, ends.y));
        }
        atomicMin(any_first, hull.x);
        atomicMax(any_end, hull.y);
        barrier();
        if (first >= any_end || end <= any_first) return;
    }

    uint runs = ceil_div(p.len, 8);
    U32x4s halves = U32x4s(p.halves + 16 * (uint64_t(head) * p.keys + first) * runs);
    for (uint item = gl_LocalInvocationIndex; item < (end - first) * runs; item += THREADS) {
        Row row = row_of(DTYPE, ACCESS, p.source + head * p.head_pitch, p.row_pitch, first + item / runs, p.len, p.step);
        mat2x4 eight = widen(DTYPE, ACCESS, FETCH_EIGHT(DTYPE, ACCESS, row, item % runs * 8));
        uint largest = largest_magnitude(eight);
        bool is_tiny = (DTYPE == BF16 || DTYPE == MXFP4) && largest - 1 < floatBitsToUint(LEAST_NORMAL_F16) - 1;
        halves.at[item] = is_tiny || largest > floatBitsToUint(LARGEST_F16) ? uvec4(0x7e007e00u) : to_halves(eight);
    }
}
