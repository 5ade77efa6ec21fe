// Turns rows of blocks into dense floats. A thread takes four values.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "transfer.glsl"
#include "blocks.glsl"
#include "exact.glsl"

void main() {
    Row source, target;
    uint quad;
    if (!find_rows(source, target, quad)) return;
    uint quads = format_of(FROM).units * UNIT / 4;
    vec4 values = load_block_values(FROM, address_in(source, quad / quads), quad % quads * 4);
    store_quad_exactly(TO, target.start + uint64_t(quad) * (4 * element_size(TO)), values);
}
