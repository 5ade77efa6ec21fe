// The f16 operands of the cooperative-matrix tiers.
//
// A *staged* row of x is its values over a power of two, so that none overflows; then zeros up to
// a multiple of K_GRANULE; then that power, as an f32.
//
// Two masks turn four codes into the f16 pairs (0, 2) and (1, 3). So quantised weights come with
// the middle two of every four values swapped, and x is staged in the same order for them.
#ifndef HALVES_GLSL
#define HALVES_GLSL

#include "operand.glsl"

const uint K_GRANULE = 64;

// The bytes from the start of a staged row to its scale.
uint scale_offset(uint k) { return 2 * K_GRANULE * ceil_div(k, K_GRANULE); }

// For a row whose largest magnitude has these bits: its scale, and the inverse. The largest value
// lands in [2^14, 2^15). A row with an infinity or a NaN stays as it is.
vec2 scale_and_factor(uint largest) {
    uint exponent = largest >> 23 == 255 ? 127 : max(largest >> 23, 15) - 14;
    return uintBitsToFloat(uvec2(exponent, 254 - exponent) << 23);
}

// Values 8 * eighth to 8 * eighth + 7 of a unit.
uvec4 unit_halves(uint dtype, PackedUnit unit, Scales scales, uint eighth) {
    f16vec2 scale = f16vec2(scales.scale[eighth / 2]), bias = f16vec2(scales.bias[eighth / 2]);
    // A byte under the bits 0x6400 is the f16 1024 + byte.
    uint offset = has_signed_levels(dtype) ? 128 : 0;
    f16vec2 zero = f16vec2(1024 + offset + format_of(dtype).zero);
    uvec4 halves;
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uint levels = code_levels(dtype, packed_codes(dtype, unit, 2 * eighth + i / 2)) ^ offset * EACH_BYTE;
        precise f16vec2 pair = unpackFloat2x16(levels >> i % 2 * 8 & 0x00ff00ffu | 0x64006400u) - zero;
        halves[i] = packFloat2x16(has_bias(dtype) ? fma(pair, scale, -bias) : pair * scale);
    }
    return halves;
}

#endif
