// Sorts runs in shared memory, with a bitonic network. A run is a power of two, and has a thread
// for every two entries, so a workgroup may hold several. A step of the walk is one run.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "sort.glsl"

// The dtype of the values, or ABSENT for the keys that an earlier pass kept.
layout(constant_id = 0) const uint X = F32;

shared uvec2 keys[2 * THREADS];

void main() {
    uint thread = gl_LocalInvocationIndex, half_run = p.run / 2, own = thread & half_run - 1;
    uint base = 2 * (thread - own);
    uvec4 at;
    bool has_run = point_of(p.walk, group_id() * (THREADS / half_run) + thread / half_run, at);
    Row x = row_of(p.x, at);
    [[unroll]] for (uint side = 0; side < 2; side++) {
        uint slot = own + side * half_run, index = at.x * p.run + slot;
        uvec2 key = LAST_KEY;
        if (has_run && index < p.len) {
            if (X == ABSENT) key = load_key(x, index);
            else key = key_of(load_float(X, address_in(x, index)), index, p.descending != 0);
        }
        keys[base + slot] = key;
    }
    barrier();

    // Two sorted halves merge by comparing mirrored entries, then entries ever closer together.
    for (uint half_size = 1; half_size <= half_run; half_size *= 2) {
        for (uint gap = half_size; gap > 0; gap /= 2) {
            uint low = 2 * thread - (thread & gap - 1);
            uint high = low ^ (gap == half_size ? 2 * gap - 1 : gap);
            uvec2 a = keys[low], b = keys[high];
            if (precedes(b, a)) {
                keys[low] = b;
                keys[high] = a;
            }
            barrier();
        }
    }

    [[unroll]] for (uint side = 0; side < 2; side++) {
        uint rank = own + side * half_run;
        uvec2 key = keys[base + rank];
        if (key != LAST_KEY) store_ranked(row_of(p.y, at), at.x, rank, key);
    }
}
