// Stages the columns of a matrix as the rows that halves.glsl describes. A workgroup turns a square
// of K_GRANULE values each way through shared memory, so that both sides move whole runs.
#version 460
#extension GL_GOOGLE_include_directive : require
// `largest` has the bits of each column's largest magnitude.
#define PUSHED_PARAMS uint64_t x, largest, staged; uint pitch, k, columns, staged_pitch;
#include "mul_mat/halves.glsl"

layout(constant_id = 0) const uint X_TYPE = F32;

const uint SIDE = K_GRANULE, QUADS = SIDE / 4, PITCH = SIDE / 2 + 1;
// A thread takes four columns in this many pairs of rows.
const uint PAIRS = SIDE / 2 * QUADS / THREADS;

// For each column, its pairs of halves.
shared uint turned[SIDE * PITCH];

vec4 load_four(uint k, uint column) {
    uint64_t address = p.x + uint64_t(min(k, p.k - 1)) * p.pitch + uint64_t(column) * element_size(X_TYPE);
    if (X_TYPE == F32) return F32x4s(address).at[0];
    uvec2 words = U32x2s(address).at[0];
    return vec4(unpack_pair(X_TYPE, words.x), unpack_pair(X_TYPE, words.y));
}

void main() {
    uint across = ceil_div(p.columns, SIDE), thread = gl_LocalInvocationIndex;
    uint first_column = group_id() % across * SIDE, first_k = group_id() / across * SIDE;
    uint own = thread % QUADS * 4, column = min(first_column + own, p.columns - 4);
    mat2x4 pairs[PAIRS];
    [[unroll]] for (uint i = 0; i < PAIRS; i++) {
        uint k = first_k + (i * THREADS + thread) / QUADS * 2;
        pairs[i] = mat2x4(load_four(k, column), load_four(k + 1, column));
    }
    uvec4 largest = U32x4s(p.largest).at[column / 4];
    [[unroll]] for (uint i = 0; i < PAIRS; i++) {
        uint pair = (i * THREADS + thread) / QUADS;
        bvec2 inside = lessThan(first_k + 2 * pair + uvec2(0, 1), uvec2(p.k));
        [[unroll]] for (uint j = 0; j < 4; j++) {
            vec2 values = vec2(pairs[i][0][j], pairs[i][1][j]) * scale_and_factor(largest[j]).y;
            turned[(own + j) * PITCH + pair] = packFloat2x16(f16vec2(mix(vec2(0), values, inside)));
        }
    }
    barrier();
    [[unroll]] for (uint i = 0; i < SIDE * SIDE / 8 / THREADS; i++) {
        uint item = i * THREADS + thread, line = item / (SIDE / 8), run = item % (SIDE / 8);
        uint row = first_column + line, at = line * PITCH + 4 * run;
        if (row >= p.columns) continue;
        uint64_t staged = p.staged + uint64_t(row) * p.staged_pitch;
        U32x4s(staged).at[first_k / 8 + run] = uvec4(turned[at], turned[at + 1], turned[at + 2], turned[at + 3]);
        if (first_k + run == 0) F32s(staged + scale_offset(p.k)).at[0] = scale_and_factor(U32s(p.largest).at[row]).x;
    }
}
