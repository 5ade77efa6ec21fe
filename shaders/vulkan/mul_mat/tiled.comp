// The plain tier of the tiled product: f32 arithmetic on operands of any dtype and strides. It
// also serves out_prod, whose rows run across K, and conv_2d, whose w is the image's patches.
//
// A step of 32 along K goes through shared memory. Thread (i, j) of the LANES_M x LANES_N grid
// sums the results at m = i, i + LANES_M, ... and n = j, j + LANES_N, ...
#version 460
#extension GL_GOOGLE_include_directive : require

// Each pair is (h, w), and image_pitches is (c, h, w).
#define MORE_PARAMS uvec2 image_size, kernel, stride, padding, dilation; uvec3 image_pitches; uint out_width;
#include "mul_mat/tile.glsl"

// What the index along an operand's stored rows is.
const uint ALONG_K = 0, ACROSS_K = 1, PATCHES = 2;

layout(constant_id = 4) const uint W_ORDER = ALONG_K;
layout(constant_id = 5) const uint X_ORDER = ALONG_K;
layout(constant_id = 6) const uint OWN_M = 4;
layout(constant_id = 7) const uint OWN_N = 4;

const uint LANES_M = TILE_M / OWN_M, LANES_N = TILE_N / OWN_N;
const uint STEP = UNIT;
// An odd pitch spreads the rows over the banks.
const uint PITCH = STEP / 4 + 1;

// The tile's rows of w, then its rows of x.
shared vec4 staged[(TILE_M + TILE_N) * PITCH];

void stage_along(Row row, uint line, uint k, uint eighth) {
    uint index = k + 8 * eighth;
    mat2x4 values = index < tile.end_k ? load_floats(row, index) : mat2x4(0);
    staged[line * PITCH + 2 * eighth] = values[0];
    staged[line * PITCH + 2 * eighth + 1] = values[1];
}

// Stages eight lines at one k, from a stored row that runs across K.
void stage_across(mat2x4 values, uint first_line, uint in_step) {
    [[unroll]] for (uint i = 0; i < 8; i++) {
        staged[(first_line + i) * PITCH + in_step / 4][in_step % 4] = values[i / 4][i % 4];
    }
}

// The value at `k`, which is (channel, kernel row, kernel column), of the patch of pixel `m`.
float patch_value(uint m, uint k) {
    uvec2 pixel = uvec2(m / p.out_width, m % p.out_width);
    uvec2 tap = uvec2(k / p.kernel.y % p.kernel.x, k % p.kernel.y);
    uvec2 at = pixel * p.stride + tap * p.dilation - p.padding;  // wraps where it is padding
    if (m >= p.m || k >= tile.end_k || any(greaterThanEqual(at, p.image_size))) return 0;
    u64vec3 offsets = u64vec3(k / p.kernel.y / p.kernel.x, at) * p.image_pitches;
    return load_float(W_TYPE, tile.w + offsets.x + offsets.y + offsets.z);
}

void stage_w(uint k) {
    uint thread = gl_LocalInvocationIndex;
    if (W_ORDER == PATCHES) {
        for (uint i = thread; i < TILE_M * STEP; i += THREADS) {
            uint line = i % TILE_M, in_step = i / TILE_M;
            staged[line * PITCH + in_step / 4][in_step % 4] = patch_value(tile.first_m + line, k + in_step);
        }
    } else if (W_ORDER == ACROSS_K) {
        for (uint i = thread; i < TILE_M / 8 * STEP; i += THREADS) {
            Row row = row_of(W_TYPE, W_ACCESS, tile.w, p.w_pitch, k + i % STEP, p.m, p.w_step);
            uint m = tile.first_m + i / STEP * 8;
            bool inside = k + i % STEP < tile.end_k && m < p.m;
            mat2x4 values = inside ? widen(W_TYPE, W_ACCESS, FETCH_EIGHT(W_TYPE, W_ACCESS, row, m)) : mat2x4(0);
            stage_across(values, i / STEP * 8, i % STEP);
        }
    } else if (IS_FLOAT(W_TYPE)) {
        for (uint i = thread; i < TILE_M * 4; i += THREADS) stage_along(w_row(i / 4), i / 4, k, i % 4);
    } else {
        for (uint line = thread; line < TILE_M; line += THREADS) {
            Row row = w_row(line);
            PackedUnit unit = FETCH_UNIT(W_ACCESS, row, k / UNIT);
            Scales scales = packed_scales(W_TYPE, unit);
            [[unroll]] for (uint word = 0; word < 8; word++) {
                staged[line * PITCH + word] = word_values(W_TYPE, packed_codes(W_TYPE, unit, word), scales, word);
            }
        }
    }
}

void stage_x(uint k) {
    for (uint i = gl_LocalInvocationIndex; i < TILE_N * 4; i += THREADS) {
        if (X_ORDER == ACROSS_K) {
            Row row = row_of(FORM(ANY, STRIDED, p.x_form), tile.x, p.x_pitch, k + i % STEP, p.n, p.x_step);
            uint n = tile.first_n + i / STEP * 8;
            bool inside = k + i % STEP < tile.end_k && n < p.n;
            stage_across(inside ? load_floats(row, n) : mat2x4(0), TILE_M + i / STEP * 8, i % STEP);
        } else {
            Row row = Row(FORM(ANY, STRIDED, p.x_form), tile.x + x_offset(result_row(i / 4)), 0, p.k, p.x_step);
            stage_along(row, TILE_M + i / 4, k, i % 4);
        }
    }
}

void main() {
    if (!find_tile()) return;
    uint lane_m = gl_LocalInvocationIndex % LANES_M, lane_n = gl_LocalInvocationIndex / LANES_M;
    float sums[OWN_N * OWN_M];
    [[unroll]] for (uint i = 0; i < OWN_N * OWN_M; i++) sums[i] = 0;

    for (uint k = tile.first_k; k < tile.end_k; k += STEP) {
        stage_w(k);
        stage_x(k);
        barrier();
        uint fours = ceil_div(min(tile.end_k - k, STEP), 4);
        [[dont_unroll]] for (uint four = 0; four < fours; four++) {
            vec4 w[OWN_M];
            [[unroll]] for (uint i = 0; i < OWN_M; i++) w[i] = staged[(i * LANES_M + lane_m) * PITCH + four];
            [[unroll]] for (uint j = 0; j < OWN_N; j++) {
                vec4 x = staged[(TILE_M + j * LANES_N + lane_n) * PITCH + four];
                [[unroll]] for (uint i = 0; i < OWN_M; i++) {
                    sums[j * OWN_M + i] = add_dot(sums[j * OWN_M + i], w[i], x);
                }
            }
        }
        barrier();
    }

    [[unroll]] for (uint j = 0; j < OWN_N; j++) {
        if (j * LANES_N + lane_n >= tile.rows) continue;
        uint result = result_row(j * LANES_N + lane_n);
        [[unroll]] for (uint i = 0; i < OWN_M; i++) {
            store_result(result, tile.first_m + i * LANES_M + lane_m, sums[j * OWN_M + i]);
        }
    }
}
