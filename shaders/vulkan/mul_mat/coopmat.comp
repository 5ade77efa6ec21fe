// The tiled product on VK_KHR_cooperative_matrix: staged x times f16 or quantised w, into f32.
//
//          TILE_M
//        +----+----+      Each subgroup sums OWN_N x OWN_M results, as a grid of matrices. While
// TILE_N |  0 |  1 |      it multiplies one step of K out of shared memory, the next is on its way
//        +----+----+      into registers. Weights are decoded as they go from there to shared
//        |  2 |  3 |      memory. With two STAGES there, a step needs only one barrier.
//        +----+----+
#version 460
#extension GL_GOOGLE_include_directive : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#include "mul_mat/halves.glsl"
#include "mul_mat/tile.glsl"

layout(constant_id = 6) const uint STEP = 32;  // divides K
layout(constant_id = 7) const uint STAGES = 2;
layout(constant_id = 8) const uint OWN_M = 32;
layout(constant_id = 9) const uint OWN_N = 32;
layout(constant_id = 10) const uint MATRIX_N = 16;
layout(constant_id = 11) const uint MATRIX_M = 16;
layout(constant_id = 12) const uint MATRIX_K = 16;
layout(constant_id = 13) const bool STORES_VECTORS = true;

#define Inputs coopmat<float16_t, gl_ScopeSubgroup, MATRIX_N, MATRIX_K, gl_MatrixUseA>
#define Weights coopmat<float16_t, gl_ScopeSubgroup, MATRIX_K, MATRIX_M, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, MATRIX_N, MATRIX_M, gl_MatrixUseAccumulator>

const uint GRID_M = OWN_M / MATRIX_M, GRID_N = OWN_N / MATRIX_N;
// A step of a row is this many runs of eight halves. An odd pitch spreads the rows over the banks.
const uint RUNS = STEP / 8, PITCH = STAGES * RUNS + 1;
const bool QUANTISED = W_TYPE != F16;
// What each thread fetches for a step.
const uint X_RUNS = (TILE_N * RUNS + THREADS - 1) / THREADS;
const uint W_RUNS = (TILE_M * RUNS + THREADS - 1) / THREADS;
const uint W_UNITS = (TILE_M * STEP / UNIT + THREADS - 1) / THREADS;

// The tile's rows of w, then its rows of x. At the end, each subgroup's matrix of results.
shared uvec4 staged[(TILE_M + TILE_N) * PITCH];
shared uint results[TILE_N];
shared float scales[TILE_N];

// Offsets from the tile's first row, so that only a base that all threads share moves along K.
uint x_starts[X_RUNS], w_starts[W_RUNS];
uvec4 x_runs[X_RUNS], w_runs[W_RUNS];
PackedUnit w_units[W_UNITS];
Sums sums[GRID_N * GRID_M];

// This thread's item `i`, of those that the threads share out.
uint item_of(uint i) { return gl_LocalInvocationIndex % THREADS + i * THREADS; }
bool exists(uint item, uint count) { return count % THREADS == 0 || item < count; }

// It only loads: to use a value here, or to branch, would be to wait for it. Past the end of K it
// loads the last step again.
void fetch(uint k) {
    k = min(k, tile.end_k - STEP);
    [[unroll]] for (uint i = 0; i < X_RUNS; i++) x_runs[i] = U32x4s(tile.x + 2 * k + x_starts[i]).at[0];
    if (QUANTISED) {
        [[unroll]] for (uint i = 0; i < W_UNITS; i++) {
            w_units[i] = fetch_unit(w_row(item_of(i) % TILE_M), k / UNIT + item_of(i) / TILE_M % (STEP / UNIT));
        }
    } else {
        [[unroll]] for (uint i = 0; i < W_RUNS; i++) w_runs[i] = U32x4s(w_row(0).start + 2 * k + w_starts[i]).at[0];
    }
}

// Moves the fetched step into the stage that starts at `first_run` of each row.
void stash(uint first_run) {
    [[unroll]] for (uint i = 0; i < X_RUNS; i++) {
        uint item = item_of(i);
        if (exists(item, TILE_N * RUNS)) staged[(TILE_M + item / RUNS) * PITCH + first_run + item % RUNS] = x_runs[i];
    }
    [[unroll]] for (uint i = 0; i < (QUANTISED ? W_UNITS : W_RUNS); i++) {
        uint item = item_of(i);
        if (QUANTISED && exists(item, TILE_M * STEP / UNIT)) {
            uint start = item % TILE_M * PITCH + first_run + item / TILE_M * 4;
            [[unroll]] for (uint run = 0; run < 4; run++) staged[start + run] = unit_halves(W_TYPE, w_units[i], run);
        } else if (!QUANTISED && exists(item, TILE_M * RUNS)) {
            staged[item / RUNS * PITCH + first_run + item % RUNS] = w_runs[i];
        }
    }
}

// Adds the staged step to the sums of the subgroup, whose corner is at (own_n, own_m).
void multiply(uint first_run, uint own_n, uint own_m) {
    [[unroll]] for (uint run = 0; run < RUNS; run += MATRIX_K / 8) {
        Weights w[GRID_M];
        [[unroll]] for (uint i = 0; i < GRID_M; i++) {
            uint start = (own_m + i * MATRIX_M) * PITCH + first_run + run;
            coopMatLoad(w[i], staged, start, PITCH, gl_CooperativeMatrixLayoutColumnMajor);
        }
        [[unroll]] for (uint j = 0; j < GRID_N; j++) {
            Inputs x;
            uint start = (TILE_M + own_n + j * MATRIX_N) * PITCH + first_run + run;
            coopMatLoad(x, staged, start, PITCH, gl_CooperativeMatrixLayoutRowMajor);
            [[unroll]] for (uint i = 0; i < GRID_M; i++) sums[j * GRID_M + i] = coopMatMulAdd(x, w[i], sums[j * GRID_M + i]);
        }
    }
}

// Scales and stores one matrix of results, by way of this subgroup's part of `staged`.
void store_matrix(Sums matrix, uint first_row, uint first_m) {
    const uint FOURS = MATRIX_M / 4;
    uint start = gl_SubgroupID * MATRIX_N * FOURS;
    coopMatStore(matrix, staged, start, FOURS, gl_CooperativeMatrixLayoutRowMajor);
    subgroupBarrier();
    [[unroll]] for (uint first = 0; first < MATRIX_N * FOURS; first += SUBGROUP_SIZE) {
        uint item = first + gl_SubgroupInvocationID;
        uint row = first_row + item / FOURS, m = first_m + item % FOURS * 4;
        if (item >= MATRIX_N * FOURS || row >= tile.rows || m >= p.m) continue;
        vec4 values = uintBitsToFloat(staged[start + item]) * scales[row];
        uint64_t result = results[row];
        if (STORES_VECTORS) {
            if (ADDS) values += F32x4s(tile.addend + 4 * (result * p.addend_pitch + m)).at[0];
            F32x4s(tile.out_rows + 4 * (result * p.m + m)).at[0] = values;
        } else {
            [[dont_unroll]] for (uint i = 0; i < 4; i++) store_result(uint(result), m + i, values[i]);
        }
    }
    subgroupBarrier();
}

void main() {
    if (!find_tile()) return;
    [[unroll]] for (uint i = 0; i < X_RUNS; i++) {
        x_starts[i] = uint(x_offset(result_row(item_of(i) / RUNS))) + item_of(i) % RUNS * 16;
    }
    [[unroll]] for (uint i = 0; i < W_RUNS; i++) {
        w_starts[i] = min(item_of(i) / RUNS, p.m - 1 - tile.first_m) * p.w_pitch + item_of(i) % RUNS * 16;
    }
    fetch(tile.first_k);
    for (uint row = gl_LocalInvocationIndex; row < TILE_N; row += THREADS) {
        results[row] = result_row(row);
        scales[row] = F32s(tile.x + x_offset(results[row]) + scale_offset(p.k)).at[0];
    }

    uint own_m = gl_SubgroupID % (TILE_M / OWN_M) * OWN_M, own_n = gl_SubgroupID / (TILE_M / OWN_M) * OWN_N;
    [[unroll]] for (uint i = 0; i < GRID_N * GRID_M; i++) sums[i] = Sums(0);
    uint current = 0;
    stash(current);
    fetch(tile.first_k + STEP);
    [[dont_unroll]] for (uint k = tile.first_k; k < tile.end_k; k += STEP) {
        uint next = STAGES == 1 ? 0 : current ^ RUNS;
        barrier();
        if (STAGES == 1) {
            multiply(current, own_n, own_m);
            barrier();
        }
        stash(next);
        fetch(k + 2 * STEP);
        if (STAGES == 2) multiply(current, own_n, own_m);
        current = next;
    }

    barrier();
    [[unroll]] for (uint i = 0; i < GRID_N * GRID_M; i++) {
        store_matrix(sums[i], own_n + i / GRID_M * MATRIX_N, tile.first_m + own_m + i % GRID_M * MATRIX_M);
    }
}
