// The product for a driver that runs on the processor. There a subgroup is one vector register,
// a load is a loop over its lanes, shared memory is no faster than any other, and a barrier is a
// switch of context. So a workgroup is one subgroup with the whole tile in registers, its lanes
// along K.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "mul_mat/tile.glsl"

layout(constant_id = 4) const uint X_TYPE = F32;
layout(constant_id = 5) const uint X_ACCESS = VECTORS;

// As `load_floats`. A load takes its time for each component, so these are of 64 bits.
mat2x4 load_wide(Row row, uint index) {
    if (row.access != VECTORS) return load_floats(row, index);
    I64s words = I64s(row.start + uint64_t(index) * element_size(row.dtype));
    Eight eight = Eight(uvec4(unpack32(words.at[0]), unpack32(words.at[1])), uvec4(0));
    if (row.dtype == F32) eight.high = uvec4(unpack32(words.at[2]), unpack32(words.at[3]));
    return widen(row.dtype, row.access, eight);
}

void main() {
    if (!find_tile()) return;
    uint lane = gl_SubgroupInvocationID;
    float sums[TILE_N * TILE_M];
    [[unroll]] for (uint i = 0; i < TILE_N * TILE_M; i++) sums[i] = 0;

    [[dont_unroll]] for (uint k = tile.first_k + 8 * lane; k < tile.end_k; k += 8 * THREADS) {
        mat2x4 x[TILE_N];
        [[unroll]] for (uint j = 0; j < TILE_N; j++) {
            x[j] = load_wide(Row(FORM(X_TYPE, X_ACCESS, p.x_form), tile.x + x_offset(result_row(j)), 0, p.k, p.x_step), k);
        }
        [[unroll]] for (uint i = 0; i < TILE_M; i++) {
            Row row = w_row(i);
            mat2x4 w = IS_FLOAT(W_TYPE) ? load_wide(row, k) : widen(W_TYPE, W_ACCESS, FETCH_EIGHT(W_TYPE, W_ACCESS, row, k));
            [[unroll]] for (uint j = 0; j < TILE_N; j++) sums[j * TILE_M + i] = add_dot(sums[j * TILE_M + i], w, x[j]);
        }
    }

    // Each lane keeps the total of one column in every THREADS, which divides TILE_M.
    float own = 0;
    [[unroll]] for (uint i = 0; i < TILE_N * TILE_M; i++) {
        float sum = sums[i];
        [[unroll]] for (uint other = 1; other < THREADS; other *= 2) sum += subgroupShuffleXor(sum, other);
        own = lane == i % THREADS ? sum : own;
        if (i % THREADS == THREADS - 1 && i / TILE_M < tile.rows) {
            store_result(result_row(i / TILE_M), tile.first_m + i % TILE_M / THREADS * THREADS + lane, own);
        }
    }
}
