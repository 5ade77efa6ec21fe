// The loop of the cooperative-matrix tiers: staged x times w, which it turns into f16, into f32.
//
// While a workgroup multiplies one step of K out of shared memory, the next is on its way into
// registers. Weights are decoded as they go from there to shared memory. With two STAGES there, a
// step needs only one barrier.
//
// bf16 and mxfp4 reach past f16's range. If a row's largest weight turns out to be far from 1, the
// tile is computed again, with that row over a power of two. A w that many tiles read may instead
// come staged like x, with its scales.
//
// The including shader defines the three functions that are declared here.
#include "mul_mat/halves.glsl"
#include "mul_mat/tile.glsl"

layout(constant_id = 4) const uint STEP = 32;  // divides K, unless ACROSS
layout(constant_id = 5) const uint STAGES = 2;
// The rows of w run across K, as in out_prod. They lie so in shared memory too, in one stage.
layout(constant_id = 6) const bool ACROSS = false;
// Many tiles have far fewer rows than TILE_N, as those of experts do.
layout(constant_id = 7) const bool SKIPS_ROWS = false;
layout(constant_id = 8) const bool W_IS_STAGED = false;

// A step of a row is this many runs of eight halves. An odd pitch spreads the rows over the banks.
const uint RUNS = STEP / 8, PITCH = STAGES * RUNS + 1;
const uint ACROSS_RUNS = TILE_M / 8, ACROSS_PITCH = ACROSS_RUNS + 1;
const bool QUANTISED = !IS_FLOAT(W_TYPE), RESCALES = W_TYPE == BF16 || W_TYPE == MXFP4;
const bool HAS_W_SCALES = RESCALES || W_IS_STAGED;
// The swap of halves.glsl then falls on the columns of the sums.
const bool SWAPS_COLUMNS = ACROSS && QUANTISED;
// What each thread fetches for a step.
const uint X_RUNS = (TILE_N * RUNS + THREADS - 1) / THREADS;
const uint W_RUNS = (TILE_M * RUNS + THREADS - 1) / THREADS;
const uint W_UNITS = (TILE_M * STEP / UNIT + THREADS - 1) / THREADS;

// The tile's rows of w, then its rows of x.
shared uvec4 staged[(TILE_M + TILE_N) * PITCH];
// For each row of the tile: its row in the result, and the scale of its x.
shared uint results[TILE_N];
shared float scales[TILE_N];
// For each row of w: the bits of its largest weight, and the power of two that it is staged over.
shared uint w_largest[RESCALES ? TILE_M : 1];
shared float w_scales[HAS_W_SCALES ? TILE_M : 1];
shared bool is_out_of_range;

void clear_sums();
// Adds the stage that starts at `first_run` of each row to the sums.
void multiply(uint first_run);
// Stores the sums, each times its row's scale and its `w_scale`. It may overwrite `staged`.
void store_sums();

// Quantised weights that run ACROSS share a scale for each unit.
float w_scale(uint row) { return HAS_W_SCALES ? w_scales[ACROSS && QUANTISED ? row & ~(UNIT - 1) : row] : 1.0; }
float inverse_of(float power_of_two) { return uintBitsToFloat((254u << 23) - floatBitsToUint(power_of_two)); }

// The sums' column for a column of the result, and the other way round.
uint sums_column(uint column) { return SWAPS_COLUMNS && (column - 1 & 2) == 0 ? column ^ 3 : column; }

// Offsets from the tile's first row, so that only a base that all threads share moves along K.
uint x_starts[X_RUNS], w_starts[W_RUNS];
uvec4 x_runs[X_RUNS], w_runs[W_RUNS];
PackedUnit w_units[W_UNITS];

// The largest magnitude so far in each row of w that this thread meets.
const uint W_ROWS = QUANTISED ? W_UNITS : ACROSS ? 8 : W_RUNS;
float largest[W_ROWS];

// This thread's item `i`, of those that the threads share out.
uint item_of(uint i) { return gl_LocalInvocationIndex % THREADS + i * THREADS; }
bool exists(uint item, uint count) { return count % THREADS == 0 || item < count; }

// ACROSS, an item lies in one line of the step. All of a thread's floats are in the same run.
uint line_of(uint item) { return (QUANTISED ? item : item / ACROSS_RUNS) % STEP; }
uint across_run() { return item_of(0) % ACROSS_RUNS; }
uint across_m() { return min(tile.first_m + 8 * across_run(), (p.m - 1) / 8 * 8); }

// The row of w that `largest[i]` is for.
uint own_row(uint i) {
    if (ACROSS) return QUANTISED ? item_of(i) / STEP * UNIT % TILE_M : 8 * across_run() + i;
    return QUANTISED ? item_of(i) % TILE_M : item_of(i) / RUNS % TILE_M;
}

// Lines past the end of K repeat the last.
Row w_line(uint k) { return row_of(W_TYPE, W_ACCESS, tile.w, p.w_pitch, min(k, tile.end_k - 1), p.m, p.w_step); }

// It only loads: to use a value here, or to branch, would be to wait for it. Past the end of K it
// loads the last step again.
void fetch(uint k) {
    k = min(k, (tile.end_k - 1) / STEP * STEP);
    [[unroll]] for (uint i = 0; i < X_RUNS; i++) x_runs[i] = U32x4s(tile.x + 2 * k + x_starts[i]).at[0];
    if (QUANTISED) {
        [[unroll]] for (uint i = 0; i < W_UNITS; i++) {
            Row row = ACROSS ? w_line(k + line_of(item_of(i))) : w_row(item_of(i) % TILE_M);
            uint unit = ACROSS ? min(tile.first_m + own_row(i), p.m - 1) / UNIT : k / UNIT + item_of(i) / TILE_M % (STEP / UNIT);
            w_units[i] = FETCH_UNIT(W_ACCESS, row, unit);
        }
    } else if (!ACROSS) {
        [[unroll]] for (uint i = 0; i < W_RUNS; i++) w_runs[i] = U32x4s(w_row(0).start + 2 * k + w_starts[i]).at[0];
    } else if (W_ACCESS == VECTORS) {
        uint64_t start = w_line(k).start + 2 * uint64_t(across_m());
        uint last = tile.end_k - 1 - k;
        [[unroll]] for (uint i = 0; i < W_RUNS; i++) w_runs[i] = U32x4s(start + min(line_of(item_of(i)), last) * p.w_pitch).at[0];
    }
}

void stash_units(uint first_run, uint k, bool is_scaled) {
    [[unroll]] for (uint i = 0; i < W_UNITS; i++) {
        uint item = item_of(i);
        uint start = ACROSS ? line_of(item) * ACROSS_PITCH + own_row(i) / 8 : item % TILE_M * PITCH + first_run + item / TILE_M * 4;
        if (!exists(item, TILE_M * STEP / UNIT)) continue;
        Scales unit_scales = packed_scales(W_TYPE, w_units[i]);
        if (ACROSS && k + line_of(item) >= tile.end_k) unit_scales.scale = unit_scales.bias = vec2(0);
        if (is_scaled) unit_scales.scale *= inverse_of(w_scales[own_row(i)]);
        else if (RESCALES) largest[i] = max(largest[i], unit_scales.scale.x);
        [[unroll]] for (uint run = 0; run < 4; run++) staged[start + run] = unit_halves(W_TYPE, w_units[i], unit_scales, run);
    }
}

void stash_floats(uint first_run, bool is_scaled) {
    [[unroll]] for (uint i = 0; i < W_RUNS; i++) {
        uint item = item_of(i);
        if (!exists(item, TILE_M * RUNS)) continue;
        uvec4 halves = w_runs[i];
        if (RESCALES) {
            mat2x4 eight = widen(W_TYPE, VECTORS, Eight(w_runs[i], uvec4(0)));
            vec4 four = max(abs(eight[0]), abs(eight[1]));
            if (is_scaled) eight *= inverse_of(w_scales[own_row(i)]);
            else largest[i] = max(max(largest[i], four.x), max(four.y, max(four.z, four.w)));
            halves = to_halves(eight);
        }
        staged[item / RUNS * PITCH + first_run + item % RUNS] = halves;
    }
}

// Floats that are not vectors come straight from memory.
void stash_floats_across(uint k, bool is_scaled) {
    [[unroll]] for (uint i = 0; i < W_RUNS; i++) {
        uint line = line_of(item_of(i));
        if (!exists(item_of(i), TILE_M * RUNS)) continue;
        Eight fetched = W_ACCESS == VECTORS ? Eight(w_runs[i], uvec4(0)) : fetch_floats(w_line(k + line), across_m());
        uvec4 halves = fetched.low;
        if (RESCALES || W_ACCESS != VECTORS) {
            mat2x4 eight = widen(W_TYPE, W_ACCESS, fetched);
            [[unroll]] for (uint j = 0; j < 8; j++) {
                if (is_scaled) eight[j / 4][j % 4] *= inverse_of(w_scales[own_row(j)]);
                else if (RESCALES) largest[j % W_ROWS] = max(largest[j % W_ROWS], abs(eight[j / 4][j % 4]));
            }
            halves = to_halves(eight);
        }
        staged[line * ACROSS_PITCH + across_run()] = k + line < tile.end_k ? halves : uvec4(0);
    }
}

// Moves the fetched step, which is that at `k`, into the stage that starts at `first_run`.
void stash(uint first_run, uint k, bool is_scaled) {
    [[unroll]] for (uint i = 0; i < X_RUNS; i++) {
        uint item = item_of(i);
        if (!exists(item, TILE_N * RUNS) || SKIPS_ROWS && i * THREADS / RUNS >= tile.rows) continue;
        staged[(TILE_M + item / RUNS) * PITCH + first_run + item % RUNS] = x_runs[i];
    }
    if (QUANTISED) stash_units(first_run, k, is_scaled);
    else if (ACROSS) stash_floats_across(k, is_scaled);
    else stash_floats(first_run, is_scaled);
}

// The first step has been fetched.
void sum_steps(bool is_scaled) {
    clear_sums();
    uint current = 0;
    stash(current, tile.first_k, is_scaled);
    fetch(tile.first_k + STEP);
    [[dont_unroll]] for (uint k = tile.first_k; k < tile.end_k; k += STEP) {
        uint next = STAGES == 1 ? 0 : current ^ RUNS;
        barrier();
        if (STAGES == 1) {
            multiply(current);
            barrier();
        }
        stash(next, k + STEP, is_scaled);
        fetch(k + 2 * STEP);
        if (STAGES == 2) multiply(current);
        current = next;
    }
    barrier();
}

// Whether the tile must be computed again. It then sets the scales, to bring the largest to 2^10.
bool chose_scales() {
    [[unroll]] for (uint i = 0; i < W_ROWS; i++) atomicMax(w_largest[own_row(i)], floatBitsToUint(largest[i]));
    barrier();
    for (uint row = gl_LocalInvocationIndex; row < TILE_M; row += THREADS) {
        uint exponent = w_largest[row] >> 23;
        if (w_largest[row] == 0 || exponent == 255 || exponent - (127 - 12) < 12 + 12) continue;
        w_scales[row] = uintBitsToFloat(max(exponent, 11) - 10 << 23);
        is_out_of_range = true;
    }
    barrier();
    return is_out_of_range;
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
    if (W_IS_STAGED) {
        for (uint row = gl_LocalInvocationIndex; row < TILE_M; row += THREADS) w_scales[row] = F32s(w_row(row).start + scale_offset(p.k)).at[0];
    }
    if (RESCALES) {
        [[unroll]] for (uint i = 0; i < W_ROWS; i++) largest[i] = 0;
        for (uint row = gl_LocalInvocationIndex; row < TILE_M; row += THREADS) {
            w_largest[row] = 0;
            w_scales[row] = 1;
        }
        if (gl_LocalInvocationIndex == 0) is_out_of_range = false;
        barrier();
    }
    // A loop around one call would cost NVIDIA's compiler seven eighths of the speed.
    sum_steps(false);
    if (RESCALES && chose_scales()) {
        fetch(tile.first_k);
        sum_steps(true);
    }
    store_sums();
}
