// Sorts runs in shared memory, with a bitonic network. A run is a power of two, and has a thread
// for every two entries, so a workgroup may hold several. A step of the walk is one run.
//
// Where few of a run are kept, only lists of that many are sorted, and each merge discards half.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "sort.glsl"

// The dtype of the values, or ABSENT for the keys that an earlier pass kept.
layout(constant_id = 0) const uint X = F32;

shared uvec2 keys[2 * THREADS];

// The first of the two entries, `gap` apart, that a thread compares.
uint lower_entry(uint thread, uint gap) { return 2 * thread - (thread & gap - 1); }

void order(uint low, uint high) {
    uvec2 a = keys[low], b = keys[high];
    if (precedes(b, a)) {
        keys[low] = b;
        keys[high] = a;
    }
}

// Two sorted halves merge by comparing mirrored entries, then entries ever closer together.
void sort_lists(uint thread, uint list) {
    for (uint half_size = 1; half_size < list; half_size *= 2) {
        for (uint gap = half_size; gap > 0; gap /= 2) {
            uint low = lower_entry(thread, gap);
            order(low, low ^ (gap == half_size ? 2 * gap - 1 : gap));
            barrier();
        }
    }
}

// Merges sorted lists that lie `apart`, in pairs, and leaves the better half in place of the first.
void keep_better_halves(uint thread, uint list, uint apart) {
    uint own = thread & list / 2 - 1, start = 4 * (thread - own) * (apart / list);
    bool has_pair = start < 2 * THREADS;
    [[unroll]] for (uint side = 0; side < 2; side++) {
        uint entry = own + side * list / 2;
        if (has_pair) order(start + entry, start + apart + list - 1 - entry);
    }
    barrier();
    for (uint gap = list / 2; gap > 0; gap /= 2) {
        uint low = start + lower_entry(own, gap);
        if (has_pair) order(low, low + gap);
        barrier();
    }
}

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

    uint list = min(2u << findMSB(max(p.keep - 1, 1)), p.run);
    sort_lists(thread, list);
    for (uint apart = list; apart < p.run; apart *= 2) keep_better_halves(thread, list, apart);

    [[unroll]] for (uint side = 0; side < 2; side++) {
        uint rank = own + side * half_run;
        uvec2 key = keys[base + rank];
        if (key != LAST_KEY) store_ranked(row_of(p.y, at), at.x, rank, key);
    }
}
