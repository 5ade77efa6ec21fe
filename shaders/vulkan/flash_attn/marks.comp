// The prepass over a mask: writes the marks that queries.glsl describes. A workgroup takes THREADS
// keys of one wide block.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "flash_attn/queries.glsl"

shared uint found[THREADS / MARK_KEYS];

void main() {
    uint groups_per_block = ceil_div(p.keys, THREADS), block = group_id() / groups_per_block;
    uint thread = gl_LocalInvocationIndex, key = group_id() % groups_per_block * THREADS + thread;
    uint first_token = place_of(0, block * p.wide_rows).token;
    uint last_token = place_of(0, (block + 1) * p.wide_rows - 1).token;
    if (thread % MARK_KEYS == 0) found[thread / MARK_KEYS] = 0;
    barrier();
    uint marks = 0;
    for (uint token = first_token; token <= last_token; token++) {
        float bias = load_mask(token, min(key, p.keys - 1));
        marks |= (floatBitsToUint(bias) != floatBitsToUint(-INFINITY) ? SHOWS : 0) | (magnitude_bits(bias) != 0 ? BIASES : 0);
    }
    atomicOr(found[thread / MARK_KEYS], marks);
    barrier();
    uint64_t word = uint64_t(block) * ceil_div(p.keys, MARK_KEYS) + key / MARK_KEYS;
    if (thread % MARK_KEYS == 0 && key < p.keys) U32s(p.marks + 4 * word).at[0] = found[thread / MARK_KEYS];
}
