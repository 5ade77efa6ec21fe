// pass.glsl in f32. LANES threads share a held record: each keeps every LANES-th quad of its rows and
// of its sums in registers. All of a subgroup's records read the same other at once.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "flash_attn_back/pass.glsl"

const uint LANES = THREADS / ROWS, QUADS = RUNS / LANES;

void main() {
    uint first = start_block(), end = any_end, row = thread_id() / LANES, lane = thread_id() % LANES;
    if (first < end) fetch(first);
    Note held = held_note(row);
    mat2x4 rows[QUADS], sums[QUADS];
    [[unroll]] for (uint i = 0; i < QUADS; i++) {
        F32x4s record = F32x4s(held_record(row));
        rows[i] = mat2x4(record.at[i * LANES + lane], record.at[RUNS + i * LANES + lane]);
        sums[i] = mat2x4(0);
    }
    [[dont_unroll]] for (; first < end; first += OTHERS) {
        stash();
        barrier();
        if (first + OTHERS < end) fetch(first + OTHERS);
        [[dont_unroll]] for (uint other = 0; other < OTHERS; other++) {
            mat2x4 passing[QUADS];
            vec2 dots = vec2(0);
            [[unroll]] for (uint i = 0; i < QUADS; i++) {
                uint at = other * RECORD + i * LANES + lane;
                passing[i] = mat2x4(uintBitsToFloat(others[at]), uintBitsToFloat(others[RUNS + at]));
                dots = vec2(add_dot(dots.x, rows[i][0], passing[i][0]), add_dot(dots.y, rows[i][1], passing[i][1]));
            }
            [[unroll]] for (uint step = 1; step < LANES; step *= 2) dots += subgroupShuffleXor(dots, step);
            vec2 factors = slope_and_weight(held, row, staged_note(other), first + other, dots);
            [[unroll]] for (uint i = 0; i < QUADS; i++) {
                sums[i][0] += factors.x * passing[i][0];
                if (HOLDS_KEYS) sums[i][1] += factors.y * passing[i][1];
            }
        }
        barrier();
    }
    [[unroll]] for (uint i = 0; i < QUADS; i++) {
        store_sums(0, row, 4 * (i * LANES + lane), sums[i][0]);
        if (HOLDS_KEYS) store_sums(1, row, 4 * (i * LANES + lane), sums[i][1]);
    }
}
