// One number from each column of a part of a matrix's rows: the sum; the dot product with that column
// of `other`, which lies alike; or the largest magnitude, with NaN above all. Rows are dense, aligned
// quads, and LANES neighbouring threads read a run of them.
#version 460
#extension GL_GOOGLE_include_directive : require
#define PUSHED_PARAMS uint64_t x, other, results; uint pitch, rows, quads, part_rows;
#include "quads.glsl"

const uint SUM = 0, DOT = 1, LARGEST = 2;

layout(constant_id = 0) const uint X = F32;
layout(constant_id = 1) const uint KIND = SUM;
layout(constant_id = 2) const uint LANES = 16;

const uint LINES = THREADS / LANES, AT_ONCE = 8;

shared vec4 found[THREADS];

vec4 joined(vec4 so_far, vec4 quad) {
    if (KIND != LARGEST) return so_far + quad;
    return uintBitsToFloat(max(floatBitsToUint(so_far), floatBitsToUint(quad) & 0x7fffffffu));
}

void main() {
    uint across = ceil_div(p.quads, LANES), part = group_id() / across, thread = gl_LocalInvocationIndex;
    uint quad = group_id() % across * LANES + thread % LANES;
    uint begin = part * p.part_rows, count = min(p.part_rows, p.rows - begin);
    uint64_t start = uint64_t(begin) * p.pitch + uint64_t(min(quad, p.quads - 1)) * 4 * element_size(X);
    vec4 own = vec4(0);
    for (uint first = thread / LANES; first < count; first += AT_ONCE * LINES) {
        vec4 quads[AT_ONCE];
        [[unroll]] for (uint i = 0; i < AT_ONCE; i++) {
            uint64_t offset = start + uint64_t(min(first + i * LINES, count - 1)) * p.pitch;
            quads[i] = load_dense_quad(X, p.x + offset);
            if (KIND == DOT) quads[i] *= load_dense_quad(X, p.other + offset);
        }
        [[unroll]] for (uint i = 0; i < AT_ONCE; i++) own = joined(own, first + i * LINES < count ? quads[i] : vec4(0));
    }
    found[thread] = own;
    barrier();
    if (thread >= LANES || quad >= p.quads) return;
    [[unroll]] for (uint line = 1; line < LINES; line++) own = joined(own, found[line * LANES + thread]);
    F32x4s(p.results + 16 * (uint64_t(part) * p.quads + quad)).at[0] = own;
}
