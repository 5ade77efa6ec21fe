// Turns rows of blocks into dense floats. A thread takes four values.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "transfer.glsl"
#include "blocks.glsl"
#include "exact.glsl"

// mxfp4's two least scales are subnormal, and a device may multiply by them as by zero.
vec4 with_tiny_scale(uint exponent, uint codes) {
    ivec4 levels = ivec4(code_levels(MXFP4, codes)) << ivec4(24, 16, 8, 0) >> 24;
    uvec4 subnormal = uvec4(abs(levels)) << 21 + exponent;
    uvec4 normal = floatBitsToUint(vec4(abs(levels))) - (128 - exponent << 23);
    uvec4 magnitudes = mix(normal, subnormal, lessThan(subnormal, uvec4(1 << 23)));
    return uintBitsToFloat(uvec4(levels) & SIGN_BIT | magnitudes);
}

void main() {
    Row source, target;
    uint quad;
    if (!find_rows(source, target, quad)) return;
    uint quads = format_of(FROM).units * UNIT / 4;
    uint64_t block = address_in(source, quad / quads);
    vec4 values = load_block_values(FROM, block, quad % quads * 4);
    uint exponent = FROM == MXFP4 ? block_header(FROM, block, 0).x : 2;
    if (exponent < 2) values = with_tiny_scale(exponent, block_codes(FROM, block, 0, quad % quads));
    store_quad_exactly(TO, target.start + uint64_t(quad) * (4 * element_size(TO)), values);
}
