// What the matrix tiers of flash_attn share: a wide block of queries, and the way out when f16
// fails. Keys and values are vectors of f16, if need be from halves.comp.
//
// A matrix product cannot skip a hidden key, and zero times its NaN is NaN. Nor does every value
// fit f16. A block that meets either sets its word in `suspects`, and plain.comp, which runs next,
// computes just those blocks again.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#include "flash_attn/queries.glsl"

layout(constant_id = 6) const uint KEYS = 32;  // taken at a time; at most MARK_KEYS
// The lengths of rows, rounded up to whole matrices.
layout(constant_id = 7) const uint QK_LEN = 64;
layout(constant_id = 8) const uint V_LEN = 64;

const float LARGEST_F16 = 65504;

shared Query queries[ROWS];
// All keys that some query sees, and those that every query's range holds.
shared uint any_first, any_end, all_first, all_end;
shared bool is_suspect;

uint key_head, in_head, block;

void start_block() {
    // The last blocks go first: in a causal prompt they have the most keys.
    uint blocks_per_head = ceil_div(p.tokens * p.ratio, ROWS);
    in_head = blocks_per_head - 1 - group_id() / p.key_heads;
    key_head = group_id() % p.key_heads;
    block = key_head * blocks_per_head + in_head;
    if (gl_LocalInvocationIndex == 0) {
        any_first = all_end = p.keys;
        any_end = all_first = 0;
        is_suspect = false;
    }
    barrier();
    for (uint row = gl_LocalInvocationIndex; row < ROWS; row += THREADS) {
        Query query = query_of(key_head, in_head * ROWS + row);
        queries[row] = query;
        atomicMax(all_first, query.first_key);
        atomicMin(all_end, query.end_key);
        if (query.first_key == query.end_key) continue;
        atomicMin(any_first, query.first_key);
        atomicMax(any_end, query.end_key);
    }
    barrier();
}

// The marks of the KEYS keys from `first` on.
uint marks_from(uint first) { return marks_of(in_head, first) | marks_of(in_head, min(first + KEYS, p.keys) - 1); }

// Steps over the runs of KEYS keys that the mask hides from the whole block.
uint next_shown(uint first) {
    while (has_mask() && first < any_end && (marks_from(first) & SHOWS) == 0) first += KEYS;
    return first;
}

// Whether the KEYS keys from `first` on have a bias of zero for every query.
bool all_see(uint first, uint marks) { return marks == SHOWS && first >= all_first && first + KEYS <= all_end; }

void finish_block() {
    barrier();
    if (gl_LocalInvocationIndex == 0) U32s(p.suspects).at[block] = uint(is_suspect);
}
