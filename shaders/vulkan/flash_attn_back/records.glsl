// The operands of flash_attn_back, as stage.comp lays them out for the tiers.
//
// A query's *record* is its q, its gradient and a note; a key's is its k, its v and a note:
//
//     | RUNS of 16 bytes | RUNS of 16 bytes | scales, lse, delta | range, token | unused |
//
// The third run of the note makes the pitch odd, which spreads records over the banks. Rows are
// padded with zeros. With HALVES they are f16 over their scales, which are powers of two; else f32.
// A row that is not finite is zeros with a scale of NaN, so that it spoils only the pairs that see it.
//
// The queries of one key head are numbered token * ratio + (head within the group). Each key head's
// records are padded to whole blocks, with queries that see nothing and keys that none sees.
#include "math.glsl"
#include "operand.glsl"

layout(constant_id = 0) const bool HALVES = false;
layout(constant_id = 1) const uint RUNS = 16;

const uint NOTE = 2 * RUNS, RECORD = NOTE + 3;

struct Note {
    vec2 scales;
    // The rest is for queries.
    float lse, delta;
    uint first_key, end_key, token;
};

Note note_of(uvec4 floats, uvec4 integers) {
    vec4 numbers = uintBitsToFloat(floats);
    return Note(numbers.xy, numbers.z, numbers.w, integers.x, integers.y, integers.z);
}

uint64_t record_address(uint64_t records, uint padded, uint key_head, uint index) {
    return records + (uint64_t(key_head) * padded + index) * (16 * RECORD);
}
