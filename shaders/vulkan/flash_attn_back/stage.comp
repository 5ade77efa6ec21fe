// Writes the records of the queries or of the keys. LANES threads of a subgroup share a record.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "flash_attn_back/records.glsl"

layout(constant_id = 2) const uint LANES = 8;

// Strides are in bytes. `form` is an operand's, or just the dtype.
struct Input { uint64_t start; uint step, token_pitch, head_pitch, form; };

PARAMS {
    Input rows[2], lse, delta, ranges;
    uint64_t records;
    uint lens[2];
    uint tokens, ratio, padded, keys;
} p;

uint token, head;

uint64_t start_in(Input tensor) { return tensor.start + uint64_t(token) * tensor.token_pitch + uint64_t(head) * tensor.head_pitch; }

// Stores one of the two rows from `target` on, and returns its scale.
float stage_row(uint which, uint64_t target, bool exists) {
    Row row = Row(FORM(ANY, STRIDED, p.rows[which].form), start_in(p.rows[which]), 0, exists ? p.lens[which] : 0, p.rows[which].step);
    uint first = thread_id() % LANES * 8, largest = 0;
    for (uint index = first; index < row.len; index += 8 * LANES) largest = max(largest, largest_magnitude(load_floats(row, index)));
    [[unroll]] for (uint lane = 1; lane < LANES; lane *= 2) largest = max(largest, subgroupShuffleXor(largest, lane));
    bool is_spoiled = largest >> 23 == 255;
    int exponent = HALVES ? clamp(int(largest >> 23) - 127, -126, 126) : 0;
    for (uint index = first; index < RUNS * (HALVES ? 8 : 4); index += 8 * LANES) {
        mat2x4 eight = index < row.len && !is_spoiled ? load_floats(row, index) * power_of_two(-exponent) : mat2x4(0);
        if (HALVES) {
            U32x4s(target).at[index / 8] = to_halves(eight);
        } else {
            F32x4s(target).at[index / 4] = eight[0];
            F32x4s(target).at[index / 4 + 1] = eight[1];
        }
    }
    return is_spoiled ? NAN : power_of_two(exponent);
}

uvec2 range_of_token() {
    if (p.ranges.start == 0) return uvec2(0, p.keys);
    uint64_t range = start_in(p.ranges);
    u64vec2 ends = u64vec2(load_int(p.ranges.form, range), load_int(p.ranges.form, range + p.ranges.step));
    if (max(ends.x, ends.y) <= p.keys) return uvec2(ends.x, max(ends.x, ends.y));
    report_bad_index();
    return uvec2(0);
}

void main() {
    uint record = group_id() * (THREADS / LANES) + thread_id() / LANES;
    uint key_head = record / p.padded, index = record % p.padded;
    token = index / p.ratio;
    head = key_head * p.ratio + index % p.ratio;
    bool exists = token < p.tokens;
    uint64_t target = record_address(p.records, p.padded, key_head, index);
    vec4 floats = vec4(0);
    floats.x = stage_row(0, target, exists);
    floats.y = stage_row(1, target + 16 * RUNS, exists);
    if (thread_id() % LANES != 0) return;
    uvec2 range = uvec2(0);
    if (exists && p.lse.start != 0) {
        floats.zw = vec2(F32s(start_in(p.lse)).at[0], F32s(start_in(p.delta)).at[0]);
        range = range_of_token();
    }
    F32x4s(target).at[NOTE] = floats;
    U32x4s(target).at[NOTE + 1] = uvec4(range, token, 0);
}
