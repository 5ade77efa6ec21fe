// The encoder of each writable block format, bit for bit as abi/ops/src/blocks/encode.rs.
#ifndef ENCODE_GLSL
#define ENCODE_GLSL

#include "blocks.glsl"
#include "exact.glsl"
#include "twofold.glsl"

void store_u16(uint64_t block, uint at, uint bits) { U16s(block + at).at[0] = uint16_t(bits); }

// The first value of the largest magnitude. Magnitudes order as their bits do, with NaN last.
float extreme_of(float values[UNIT]) {
    float extreme = values[0];
    [[unroll]] for (uint i = 1; i < UNIT; i++) {
        if (magnitude_bits(values[i]) > magnitude_bits(extreme)) extreme = values[i];
    }
    return extreme;
}

// Writes a block of q4_0, q4_1, q5_0, q5_1 or q8_0.
void encode_unit(uint dtype, uint64_t block, float values[UNIT]) {
    Format format = format_of(dtype);
    uint top = (1u << format.bits) - 1;
    float least = values[0], greatest = values[0], step;
    if (has_bias(dtype)) {
        [[unroll]] for (uint i = 1; i < UNIT; i++) {
            least = smaller(values[i], least);
            greatest = larger(values[i], greatest);
        }
        step = rounded_quotient(greatest - least, float(top));
        store_u16(block, 2, f16_bits(least));
    } else if (dtype == Q8_0) {
        step = rounded_quotient(abs(extreme_of(values)), 127);
    } else {
        // By bits, since the step of a block of zeros is -0.
        float extreme = extreme_of(values);
        step = with_sign(abs(extreme) * (1.0 / format.zero), negated(extreme));
    }
    store_u16(block, 0, f16_bits(step));

    float per_step = step == 0 ? 0.0 : rounded_quotient(1, step);
    uint codes[UNIT], fifth_bits = 0;
    [[unroll]] for (uint i = 0; i < UNIT; i++) {
        precise float level = (has_bias(dtype) ? values[i] - least : values[i]) * per_step;
        level = dtype == Q8_0 ? round_away(level) : level + (format.zero + 0.5);
        uint code = is_finite(level) ? uint(int(level)) : 0;
        codes[i] = dtype == Q8_0 ? code & 255 : min(code, top);
        fifth_bits |= codes[i] >> 4 << i;
    }
    if (format.bits == 5) {
        store_u16(block, format.bytes - 20, fifth_bits);
        store_u16(block, format.bytes - 18, fifth_bits >> 16);
    }
    [[unroll]] for (uint i = 0; i < 16; i += 2) {
        uint low = codes[i] | codes[i + 1] << 8, high = codes[i + 16] | codes[i + 17] << 8;
        if (dtype == Q8_0) store_u16(block, 2 + i, low);
        uint nibbles = low & 0x0f0f | (high & 0x0f0f) << 4;
        store_u16(block, format.bytes - 16 + i, dtype == Q8_0 ? high : nibbles);
    }
}

// Writes the signs of one unit of a q1_0 block, and adds its magnitudes to the twofold `total`.
void encode_signs(uint64_t block, uint unit, float values[UNIT], inout vec2 total) {
    uint signs = 0;
    [[unroll]] for (uint i = 0; i < UNIT; i++) {
        uint bits = floatBitsToUint(values[i]);
        if (bits <= 0x7f800000u || bits == SIGN_BIT) signs |= 1u << i;
        vec2 sum = exact_sum(total.x, abs(values[i]));
        total = vec2(sum.x, total.y + sum.y);
    }
    store_u16(block, 2 + 4 * unit, signs);
    store_u16(block, 4 + 4 * unit, signs >> 16);
}

// Finishes a q1_0 block.
void encode_mean(uint64_t block, vec2 total) {
    precise float mean = (is_finite(total.x) ? total.x + total.y : total.x) * (1.0 / 128);
    store_u16(block, 0, f16_bits(mean));
}

#endif
