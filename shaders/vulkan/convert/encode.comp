// Turns rows of floats into blocks. A thread takes one block.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "transfer.glsl"
#include "encode.glsl"

layout(constant_id = 4) const bool ALIGNED = false;

void main() {
    Row source, target;
    uint index;
    if (!find_rows(source, target, index)) return;
    uint64_t block = address_in(target, index);
    uint units = format_of(TO).units;
    source.start += uint64_t(index) * source.stride * (units * UNIT);
    vec2 total = vec2(0);
    [[dont_unroll]] for (uint unit = 0; unit < units; unit++) {
        float values[UNIT];
        [[unroll]] for (uint first = 0; first < UNIT; first += 4) {
            vec4 quad = load_quad(FROM, ALIGNED, source, unit * UNIT + first, units * UNIT);
            [[unroll]] for (uint i = 0; i < 4; i++) values[first + i] = quad[i];
        }
        if (TO == Q1_0) encode_signs(block, unit, values, total);
        else encode_unit(TO, block, values);
    }
    if (TO == Q1_0) encode_mean(block, total);
}
