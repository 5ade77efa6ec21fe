// steps.glsl on VK_KHR_cooperative_matrix.
//
//          TILE_M
//        +----+----+
// TILE_N |  0 |  1 |      Each subgroup sums OWN_N x OWN_M results, as a grid of matrices.
//        +----+----+
//        |  2 |  3 |
//        +----+----+
#version 460
#extension GL_GOOGLE_include_directive : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#include "mul_mat/steps.glsl"

layout(constant_id = 9) const uint OWN_M = 32;
layout(constant_id = 10) const uint OWN_N = 32;
layout(constant_id = 11) const uint MATRIX_N = 16;
layout(constant_id = 12) const uint MATRIX_M = 16;
layout(constant_id = 13) const uint MATRIX_K = 16;

#define Inputs coopmat<float16_t, gl_ScopeSubgroup, MATRIX_N, MATRIX_K, gl_MatrixUseA>
#define Weights coopmat<float16_t, gl_ScopeSubgroup, MATRIX_K, MATRIX_M, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, MATRIX_N, MATRIX_M, gl_MatrixUseAccumulator>

const uint GRID_M = OWN_M / MATRIX_M, GRID_N = OWN_N / MATRIX_N;
// The matrices of w along K that are held at once. Holding a whole step saves branches.
const uint DEPTH = SKIPS_ROWS ? STEP / MATRIX_K : 1;

Sums sums[GRID_N * GRID_M];

// The corner of this subgroup's share.
uint own_m() { return gl_SubgroupID % (TILE_M / OWN_M) * OWN_M; }
uint own_n() { return OWN_N == TILE_N ? 0 : gl_SubgroupID / (TILE_M / OWN_M) * OWN_N; }

bool is_skipped(uint grid_row) { return SKIPS_ROWS && own_n() + grid_row * MATRIX_N >= tile.rows; }

void clear_sums() {
    [[unroll]] for (uint i = 0; i < GRID_N * GRID_M; i++) sums[i] = Sums(0);
}

void multiply(uint first_run) {
    [[unroll]] for (uint first = 0; first < STEP; first += DEPTH * MATRIX_K) {
        Weights w[DEPTH * GRID_M];
        [[unroll]] for (uint i = 0; i < DEPTH * GRID_M; i++) {
            uint k = first + i / GRID_M * MATRIX_K, m = own_m() + i % GRID_M * MATRIX_M;
            if (ACROSS) coopMatLoad(w[i], staged, k * ACROSS_PITCH + m / 8, ACROSS_PITCH, gl_CooperativeMatrixLayoutRowMajor);
            else coopMatLoad(w[i], staged, m * PITCH + first_run + k / 8, PITCH, gl_CooperativeMatrixLayoutColumnMajor);
        }
        [[unroll]] for (uint j = 0; j < GRID_N; j++) {
            if (is_skipped(j)) continue;
            [[unroll]] for (uint deep = 0; deep < DEPTH; deep++) {
                Inputs x;
                uint start = (TILE_M + own_n() + j * MATRIX_N) * PITCH + first_run + (first + deep * MATRIX_K) / 8;
                coopMatLoad(x, staged, start, PITCH, gl_CooperativeMatrixLayoutRowMajor);
                [[unroll]] for (uint i = 0; i < GRID_M; i++) {
                    sums[j * GRID_M + i] = coopMatMulAdd(x, w[deep * GRID_M + i], sums[j * GRID_M + i]);
                }
            }
        }
    }
}

// A row of the grid at a time goes through this subgroup's part of `staged`, so that neighbouring
// threads store neighbouring results.
void store_sums() {
    const uint FOURS = OWN_M / 4, SUM_PITCH = FOURS + 2, EACH = MATRIX_N * FOURS / SUBGROUP_SIZE;
    uint start = gl_SubgroupID * MATRIX_N * SUM_PITCH;
    bool has_fours = ((p.m | p.addend_pitch) & 3 | uint(tile.addend) & 15) == 0;
    // Unrolled, this makes the whole shader eight times slower on NVIDIA's driver.
    [[dont_unroll]] for (uint j = 0; j < GRID_N; j++) {
        if (!JOINS_SUBGROUP_BARRIERS && is_skipped(j)) continue;
        // An index that is not a constant would move the sums from registers to memory.
        [[unroll]] for (uint i = 0; i < GRID_N * GRID_M; i++) {
            uint at = start + i % GRID_M * MATRIX_M / 4;
            if (i / GRID_M == j) coopMatStore(sums[i], staged, at, SUM_PITCH, gl_CooperativeMatrixLayoutRowMajor);
        }
        subgroupBarrier();
        uint first_row = own_n() + j * MATRIX_N, first_m = tile.first_m + own_m();
        if (has_fours) {
            // Every addend is asked for before the first is waited for.
            vec4 addends[EACH];
            [[unroll]] for (uint i = 0; i < EACH; i++) {
                uint item = i * SUBGROUP_SIZE + gl_SubgroupInvocationID, m = min(first_m + item % FOURS * 4, p.m - 4);
                uint64_t result = results[first_row + item / FOURS];
                addends[i] = has_addend() ? F32x4s(tile.addend + 4 * (result * p.addend_pitch + m)).at[0] : vec4(-0.0);
            }
            [[unroll]] for (uint i = 0; i < EACH; i++) {
                uint item = i * SUBGROUP_SIZE + gl_SubgroupInvocationID;
                uint row = first_row + item / FOURS, m = first_m + item % FOURS * 4;
                vec4 values = uintBitsToFloat(staged[start + item / FOURS * SUM_PITCH + item % FOURS]) * scales[row];
                if (SWAPS_COLUMNS) values = values.xzyw;
                [[unroll]] for (uint part = 0; part < 4; part++) values[part] *= w_scale(m - tile.first_m + part);
                if (row < tile.rows && m < p.m) F32x4s(tile.out_rows + 4 * (uint64_t(results[row]) * p.m + m)).at[0] = values + addends[i];
            }
        } else {
            [[dont_unroll]] for (uint item = gl_SubgroupInvocationID; item < MATRIX_N * OWN_M; item += SUBGROUP_SIZE) {
                uint row = first_row + item / OWN_M, column = item % OWN_M;
                float sum = uintBitsToFloat(staged[start + item / OWN_M * SUM_PITCH + column / 4][sums_column(column) % 4]);
                if (row < tile.rows) store_result(results[row], first_m + column, sum * scales[row] * w_scale(own_m() + column));
            }
        }
        subgroupBarrier();
    }
}
