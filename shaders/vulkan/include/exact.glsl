// Conversions and a division that give IEEE's bits on every device, by working on integers.
#ifndef EXACT_GLSL
#define EXACT_GLSL

#include "dtypes.glsl"
#include "math.glsl"

// bits / 2^shift, rounded to nearest even; `shift` is from 1 to 31.
uint shift_rounding(uint bits, uint shift) {
    return bits + (1u << shift - 1) - 1 + (bits >> shift & 1) >> shift;
}

uint significand(float x) { return floatBitsToUint(x) & 0x7fffff | 0x800000; }

uint f16_bits(float value) {
    uint bits = magnitude_bits(value), exponent = bits >> 23;
    uint normal = min(shift_rounding(bits - (112u << 23), 13), 0x7c00);
    uint subnormal = shift_rounding(significand(value), clamp(126 - exponent, 1, 31));
    uint magnitude = exponent > 112 ? normal : subnormal;
    if (bits > 0x7f800000u) magnitude = 0x7e00 | bits >> 13 & 0x3ff;
    return floatBitsToUint(value) >> 16 & 0x8000 | magnitude;
}

float f16_value(uint bits) {
    uint magnitude = bits & 0x7fff;
    uint wide = (magnitude << 13) + (magnitude < 0x7c00 ? 112u << 23 : 224u << 23);
    if (magnitude < 0x400) wide = floatBitsToUint(float(magnitude) * power_of_two(-24));
    return uintBitsToFloat((bits & 0x8000) << 16 | wide);
}

// The bits of an f16 or a bf16.
uint narrow_bits(uint dtype, float value) {
    return dtype == F16 ? f16_bits(value) : bf16_bits(value);
}

float load_exactly(uint dtype, uint64_t address) {
    if (dtype == F32) return F32s(address).at[0];
    uint bits = uint(U16s(address).at[0]);
    return dtype == F16 ? f16_value(bits) : uintBitsToFloat(bits << 16);
}

void store_exactly(uint dtype, uint64_t address, float value) {
    if (dtype == F32) F32s(address).at[0] = value;
    else U16s(address).at[0] = uint16_t(narrow_bits(dtype, value));
}

// `address` is aligned to the four values.
void store_quad_exactly(uint dtype, uint64_t address, vec4 quad) {
    uvec4 bits;
    [[unroll]] for (uint i = 0; i < 4; i++) bits[i] = narrow_bits(dtype, quad[i]);
    if (dtype == F32) F32x4s(address).at[0] = quad;
    else U32x2s(address).at[0] = bits.xz | bits.yw << 16;
}

// a / b, correctly rounded wherever both and the result are normal numbers.
float rounded_quotient(float a, float b) {
    ivec2 exponents = ivec2(magnitude_bits(a) >> 23, magnitude_bits(b) >> 23);
    bool below_one = significand(a) < significand(b);
    int exponent = exponents.x - exponents.y + (below_one ? 126 : 127);
    ivec3 all_three = ivec3(exponents, exponent);
    if (clamp(all_three, 1, 254) != all_three) return a / b;
    // 25 bits of the quotient. It cannot lie halfway between two floats, so the last one decides.
    uint quotient = uint((uint64_t(significand(a)) << (below_one ? 25 : 24)) / significand(b));
    uint sign = (floatBitsToUint(a) ^ floatBitsToUint(b)) & SIGN_BIT;
    return uintBitsToFloat(sign | (uint(exponent - 1) << 23) + (quotient + 1 >> 1));
}

#endif
