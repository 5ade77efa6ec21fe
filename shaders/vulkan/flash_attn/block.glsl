// What the matrix tiers of flash_attn share: a block of queries, and the way out when f16 fails.
//
// A matrix product cannot skip a hidden key, and zero times its NaN is NaN. Nor does every value
// fit f16. A block that meets either sets its word in `suspects`, and plain.comp, which runs next,
// computes just those blocks again.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#include "flash_attn/queries.glsl"

layout(constant_id = 12) const uint KEYS = 32;  // taken at a time
// The lengths of rows, rounded up to whole matrices.
layout(constant_id = 13) const uint QK_LEN = 64;
layout(constant_id = 14) const uint V_LEN = 64;

const float LARGEST_F16 = 65504;

shared Query queries[ROWS];
// All keys that some query sees, and those that every query's range holds.
shared uint any_first, any_end, all_first, all_end;
shared bool is_suspect;

uint key_head, block;

void start_block() {
    // The last blocks go first: in a causal prompt they have the most keys.
    uint key_heads = p.heads / RATIO, blocks_per_head = ceil_div(p.tokens * RATIO, ROWS);
    uint in_head = blocks_per_head - 1 - group_id() / key_heads;
    key_head = group_id() % key_heads;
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

// Whether the KEYS keys from `first` on have a bias of zero for every query.
bool all_see(uint first) { return MASK_TYPE == ABSENT && first >= all_first && first + KEYS <= all_end; }

void finish_block() {
    barrier();
    if (gl_LocalInvocationIndex == 0) U32s(p.suspects).at[block] = uint(is_suspect);
}
