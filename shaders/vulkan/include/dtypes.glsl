// Loads and stores of single elements. A `dtype` argument is a specialisation constant, so that
// the driver keeps only one branch.
#ifndef DTYPES_GLSL
#define DTYPES_GLSL

#include "common.glsl"

// GGUF's type ids.
const uint F32 = 0, F16 = 1, BF16 = 30, I32 = 26, I64 = 27;

// In place of a constant dtype: a parameter gives it. One slower pipeline then serves all the
// unusual operands, each of which would otherwise cost a compilation.
const uint ANY = 254;
#define EITHER(constant, parameter) (constant == ANY ? (parameter) : constant)

bool is_float(uint dtype) { return dtype == F32 || dtype == F16 || dtype == BF16; }

// The bytes in an element of a float or an integer dtype.
uint element_size(uint dtype) { return dtype == I64 ? 8 : dtype == F32 || dtype == I32 ? 4 : 2; }

// The two f16 or bf16 values in a word, the low half first.
vec2 unpack_pair(uint dtype, uint word) {
    if (dtype == F16) return vec2(unpackFloat2x16(word));
    return uintBitsToFloat(uvec2(word << 16, word & 0xffff0000u));
}

// Rounds to nearest even.
uint bf16_bits(float value) {
    uint bits = floatBitsToUint(value);
    if ((bits & 0x7fffffffu) > 0x7f800000u) return bits >> 16 | 0x40;
    return (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}

float load_float(uint dtype, uint64_t address) {
    if (dtype == F32) return F32s(address).at[0];
    return unpack_pair(dtype, uint(U16s(address).at[0])).x;
}

void store_float(uint dtype, uint64_t address, float value) {
    if (dtype == F32) F32s(address).at[0] = value;
    else if (dtype == F16) F16s(address).at[0] = float16_t(value);
    else U16s(address).at[0] = uint16_t(bf16_bits(value));
}

int64_t load_int(uint dtype, uint64_t address) {
    if (dtype == I32) return int64_t(I32s(address).at[0]);
    return I64s(address).at[0];
}

#endif
