// Decodes a quantised matrix into dense f16, in the order of halves.glsl. A workgroup reads a part
// of a band, a unit for each thread, and turns it in shared memory so as to write along rows.
#version 460
#extension GL_GOOGLE_include_directive : require

#define PUSHED_PARAMS uint64_t w, halves; uint m, k, w_pitch;
#include "mul_mat/halves.glsl"

layout(constant_id = 0) const uint W_TYPE = Q4_0;
layout(constant_id = 1) const uint W_ACCESS = PACKED;

const uint UNITS = THREADS / BAND_ROWS, PITCH = 4 * UNITS + 1;

shared uvec4 runs[BAND_ROWS * PITCH];

void main() {
    uint groups_per_band = ceil_div(p.k / UNIT, UNITS), thread = gl_LocalInvocationIndex;
    uint first_row = group_id() / groups_per_band * BAND_ROWS, first_unit = group_id() % groups_per_band * UNITS;
    Row row = row_of(W_TYPE, W_ACCESS, p.w, p.w_pitch, min(first_row + thread % BAND_ROWS, p.m - 1), p.k, 0);
    PackedUnit unit = fetch_unit(row, min(first_unit + thread / BAND_ROWS, p.k / UNIT - 1));
    [[unroll]] for (uint run = 0; run < 4; run++) {
        runs[thread % BAND_ROWS * PITCH + thread / BAND_ROWS * 4 + run] = unit_halves(W_TYPE, unit, run);
    }
    barrier();
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uint line = (i * THREADS + thread) / (4 * UNITS), run = thread % (4 * UNITS), index = first_unit * UNIT + 8 * run;
        if (first_row + line >= p.m || index >= p.k) continue;
        U32x4s(p.halves + 2 * (uint64_t(first_row + line) * p.k + index)).at[0] = runs[line * PITCH + run];
    }
}
