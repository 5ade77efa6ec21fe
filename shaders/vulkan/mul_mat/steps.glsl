// The loop of the cooperative-matrix tiers: staged x times w, which it turns into f16, into f32.
//
// While a workgroup multiplies one step of K out of shared memory, the next is on its way into
// registers. Weights are decoded as they go from there to shared memory. With two STAGES there, a
// step needs only one barrier.
//
// bf16 and mxfp4 reach past f16's range. If a row's largest weight turns out to be far from 1, the
// tile is computed again, with that row over a power of two. That does not work ACROSS.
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

// A step of a row is this many runs of eight halves. An odd pitch spreads the rows over the banks.
const uint RUNS = STEP / 8, PITCH = STAGES * RUNS + 1, ACROSS_PITCH = TILE_M / 8 + 1;
const bool QUANTISED = !IS_FLOAT(W_TYPE), RESCALES = W_TYPE == BF16 || W_TYPE == MXFP4;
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
shared float w_scales[RESCALES ? TILE_M : 1];
shared bool is_out_of_range;

void clear_sums();
// Adds the stage that starts at `first_run` of each row to the sums.
void multiply(uint first_run);
// Stores the sums, each times its row's scale and its `w_scale`. It may overwrite `staged`.
void store_sums();

float w_scale(uint row) { return RESCALES ? w_scales[row] : 1.0; }
float inverse_of(float power_of_two) { return uintBitsToFloat((254u << 23) - floatBitsToUint(power_of_two)); }

// Offsets from the tile's first row, so that only a base that all threads share moves along K.
uint x_starts[X_RUNS], w_starts[W_RUNS];
uvec4 x_runs[X_RUNS], w_runs[W_RUNS];
PackedUnit w_units[W_UNITS];

// The largest magnitude that each of this thread's items of w has had.
const uint W_ITEMS = QUANTISED ? W_UNITS : W_RUNS;
float largest[W_ITEMS];

// This thread's item `i`, of those that the threads share out.
uint item_of(uint i) { return gl_LocalInvocationIndex % THREADS + i * THREADS; }
bool exists(uint item, uint count) { return count % THREADS == 0 || item < count; }

uint row_of_item(uint item) { return QUANTISED ? item % TILE_M : item / RUNS % TILE_M; }

// It only loads: to use a value here, or to branch, would be to wait for it. Past the end of K it
// loads the last step again.
void fetch(uint k) {
    k = min(k, (tile.end_k - 1) / STEP * STEP);
    [[unroll]] for (uint i = 0; i < X_RUNS; i++) x_runs[i] = U32x4s(tile.x + 2 * k + x_starts[i]).at[0];
    if (QUANTISED && !ACROSS) {
        [[unroll]] for (uint i = 0; i < W_UNITS; i++) {
            Row row = w_row(item_of(i) % TILE_M);
            w_units[i] = FETCH_UNIT(W_ACCESS, row, k / UNIT + item_of(i) / TILE_M % (STEP / UNIT));
        }
    } else if (!ACROSS) {
        [[unroll]] for (uint i = 0; i < W_RUNS; i++) w_runs[i] = U32x4s(w_row(0).start + 2 * k + w_starts[i]).at[0];
    }
}

void stash_units(uint first_run) {
    [[unroll]] for (uint i = 0; i < W_UNITS; i++) {
        uint item = item_of(i), start = item % TILE_M * PITCH + first_run + item / TILE_M * 4;
        if (!exists(item, TILE_M * STEP / UNIT)) continue;
        Scales unit_scales = packed_scales(W_TYPE, w_units[i]);
        if (RESCALES) {
            largest[i] = max(largest[i], unit_scales.scale.x);
            unit_scales.scale *= inverse_of(w_scales[row_of_item(item)]);
        }
        [[unroll]] for (uint run = 0; run < 4; run++) staged[start + run] = unit_halves(W_TYPE, w_units[i], unit_scales, run);
    }
}

void stash_floats(uint first_run) {
    [[unroll]] for (uint i = 0; i < W_RUNS; i++) {
        uint item = item_of(i);
        if (!exists(item, TILE_M * RUNS)) continue;
        uvec4 halves = w_runs[i];
        if (RESCALES) {
            mat2x4 eight = widen(W_TYPE, VECTORS, Eight(w_runs[i], uvec4(0)));
            vec4 four = max(abs(eight[0]), abs(eight[1]));
            largest[i] = max(max(largest[i], four.x), max(four.y, max(four.z, four.w)));
            halves = to_halves(eight * inverse_of(w_scales[row_of_item(item)]));
        }
        staged[item / RUNS * PITCH + first_run + item % RUNS] = halves;
    }
}

// Straight from memory, with zeros past the ends of w.
void stash_across(uint first_k) {
    for (uint item = gl_LocalInvocationIndex; item < STEP * TILE_M / 8; item += THREADS) {
        uint line = item / (TILE_M / 8), run = item % (TILE_M / 8), m = tile.first_m + 8 * run;
        Row row = row_of(W_TYPE, W_ACCESS, tile.w, p.w_pitch, first_k + line, p.m, p.w_step);
        bool inside = first_k + line < tile.end_k && m < p.m;
        Eight fetched = inside ? FETCH_EIGHT(W_TYPE, W_ACCESS, row, m) : ZEROS;
        staged[line * ACROSS_PITCH + run] = W_ACCESS == VECTORS ? fetched.low : to_halves(widen(W_TYPE, W_ACCESS, fetched));
    }
}

// Moves the fetched step, which is that at `k`, into the stage that starts at `first_run`.
void stash(uint first_run, uint k) {
    [[unroll]] for (uint i = 0; i < X_RUNS; i++) {
        uint item = item_of(i);
        if (!exists(item, TILE_N * RUNS) || SKIPS_ROWS && i * THREADS / RUNS >= tile.rows) continue;
        staged[(TILE_M + item / RUNS) * PITCH + first_run + item % RUNS] = x_runs[i];
    }
    if (ACROSS) stash_across(k);
    else if (QUANTISED) stash_units(first_run);
    else stash_floats(first_run);
}

// The first step has been fetched.
void sum_steps() {
    clear_sums();
    uint current = 0;
    stash(current, tile.first_k);
    fetch(tile.first_k + STEP);
    [[dont_unroll]] for (uint k = tile.first_k; k < tile.end_k; k += STEP) {
        uint next = STAGES == 1 ? 0 : current ^ RUNS;
        barrier();
        if (STAGES == 1) {
            multiply(current);
            barrier();
        }
        stash(next, k + STEP);
        fetch(k + 2 * STEP);
        if (STAGES == 2) multiply(current);
        current = next;
    }
    barrier();
}

// Whether the tile must be computed again. It then sets the scales, to bring the largest to 2^10.
bool chose_scales() {
    [[unroll]] for (uint i = 0; i < W_ITEMS; i++) atomicMax(w_largest[row_of_item(item_of(i))], floatBitsToUint(largest[i]));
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
    if (RESCALES) {
        [[unroll]] for (uint i = 0; i < W_ITEMS; i++) largest[i] = 0;
        for (uint row = gl_LocalInvocationIndex; row < TILE_M; row += THREADS) {
            w_largest[row] = 0;
            w_scales[row] = 1;
        }
        if (gl_LocalInvocationIndex == 0) is_out_of_range = false;
        barrier();
    }
    // A loop around one call would cost NVIDIA's compiler seven eighths of the speed.
    sum_steps();
    if (RESCALES && chose_scales()) {
        fetch(tile.first_k);
        sum_steps();
    }
    store_sums();
}
