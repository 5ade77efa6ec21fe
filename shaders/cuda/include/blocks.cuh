// The block formats as GGUF lays them out, one value at a time. abi/ops/src/blocks/decode.rs lists
// each one's fields. A value is step·level(code), plus an offset in some formats.
#pragma once
#include "common.cuh"

DEVICE constexpr bool is_float(u32 dtype) { return dtype == F32 || dtype == F16 || dtype == BF16; }

DEVICE constexpr u32 block_len(u32 dtype) {
    bool is_long = (dtype >= Q2_K && dtype <= Q6_K) || dtype == IQ4_XS;
    return is_float(dtype) ? 1 : is_long ? 256 : dtype == Q1_0 ? 128 : 32;
}

DEVICE constexpr bool has_offset(u32 dtype) {
    return dtype == Q4_1 || dtype == Q5_1 || dtype == Q2_K || dtype == Q4_K || dtype == Q5_K;
}

// The code whose level is 0, where levels are evenly spaced.
DEVICE constexpr int zero_code(u32 dtype) {
    return dtype == Q3_K ? 4 : dtype == Q4_0 ? 8 : dtype == Q5_0 ? 16 : dtype == Q6_K ? 32
           : dtype == Q8_0 ? 128 : 0;
}

DEVICE constexpr bool has_table(u32 dtype) {
    return dtype == IQ4_NL || dtype == IQ4_XS || dtype == MXFP4;
}

// The levels of a table, plus `table_bias`, four to a word.
DEVICE constexpr int table_bias(u32 dtype) { return dtype == MXFP4 ? 12 : 128; }
DEVICE constexpr u32 table_word(u32 dtype, u32 i) {
    if (dtype == MXFP4) return i == 0 ? 0x0f0e0d0c : i == 1 ? 0x18141210 : i == 2 ? 0x090a0b0c : 0x00040608;
    return i == 0 ? 0x3f2d1801 : i == 1 ? 0x766a5d4f : i == 2 ? 0xa6998d81 : 0xf1d9c5b5;
}

DEVICE int level_of(u32 dtype, u32 code) {
    if (has_table(dtype)) return (int)(table_word(dtype, code / 4) >> code % 4 * 8 & 255) - table_bias(dtype);
    return dtype == Q1_0 ? 2 * (int)code - 1 : (int)code - zero_code(dtype);
}

// Field j, where each run of `run` bytes gives its bytes' lowest fields, then their next lowest.
DEVICE u32 field(const u8* bytes, u32 bits, u32 run, u32 j) {
    u32 layer = j / run, layers = 8 / bits;
    return bytes[layer / layers * run + j % run] >> layer % layers * bits & ((1 << bits) - 1);
}

DEVICE u32 code_of(u32 dtype, const u8* b, u32 j) {
    switch (dtype) {
    case Q4_0: case IQ4_NL: return field(b + 2, 4, 16, j);
    case Q4_1: return field(b + 4, 4, 16, j);
    case Q5_0: return field(b + 6, 4, 16, j) | field(b + 2, 1, 1, j) << 4;
    case Q5_1: return field(b + 8, 4, 16, j) | field(b + 4, 1, 1, j) << 4;
    case Q8_0: return b[2 + j] ^ 128;
    case Q2_K: return field(b + 16, 2, 32, j);
    case Q3_K: return field(b + 32, 2, 32, j) | field(b, 1, 32, j) << 2;
    case Q4_K: return field(b + 16, 4, 32, j);
    case Q5_K: return field(b + 48, 4, 32, j) | field(b + 16, 1, 32, j) << 4;
    case Q6_K: return field(b, 4, 64, j) | field(b + 128, 2, 32, j) << 4;
    case IQ4_XS: return field(b + 8, 4, 16, j);
    case MXFP4: return field(b + 1, 4, 16, j);
    default: return field(b + 2, 1, 1, j);
    }
}

// Where a block's f16 `d` lies. Its `m`, if it has one, follows.
DEVICE constexpr u32 d_at(u32 dtype) {
    return dtype == Q2_K ? 80 : dtype == Q3_K ? 108 : dtype == Q6_K ? 208 : 0;
}

DEVICE u16 bits_at(const u8* bytes) { return bytes[0] | bytes[1] << 8; }

// The bf16 step of an mxfp4 block.
DEVICE u16 power_bits(u32 exponent) { return exponent < 2 ? 32 << exponent : (exponent - 1) << 7; }

// The scale (0) or the minimum (1) of 32 values, from the 12 bytes of a q4_k or q5_k block.
DEVICE u32 six_bits(const u8* bytes, u32 which, u32 group) {
    u32 own = bytes[4 * which + group % 4];
    return group < 4 ? own & 63 : (bytes[4 + group] >> 4 * which & 15) | own >> 6 << 4;
}

// The integers by which `d` and `m` are multiplied for value j of a block.
DEVICE int2 multipliers(u32 dtype, const u8* b, u32 j) {
    switch (dtype) {
    case Q2_K: return {b[j / 16] & 15, -(b[j / 16] >> 4)};
    case Q3_K: return {(int)(field(b + 96, 4, 8, j / 16) | field(b + 104, 2, 4, j / 16) << 4) - 32, 0};
    case Q4_K: case Q5_K: return {(int)six_bits(b + 4, 0, j / 32), -(int)six_bits(b + 4, 1, j / 32)};
    case Q6_K: return {(signed char)b[192 + j / 16], 0};
    case IQ4_XS: return {(int)(field(b + 4, 4, 1, j / 32) | field(b + 2, 2, 1, j / 32) << 4) - 32, 0};
    default: return {1, 1};
    }
}

// The products are exact, so only the sum rounds. A minimum of 0 gives an offset of −0·m.
DEVICE float value_of(u32 dtype, u16 d, u16 m, int2 times, u32 code) {
    float step = dtype == MXFP4 ? from_bf16(d) : from_f16(d) * times.x;
    float value = __fmul_rn(step, level_of(dtype, code));
    if (!has_offset(dtype)) return value;
    return __fadd_rn(value, block_len(dtype) == 32 ? from_f16(m) : -(from_f16(m) * -times.y));
}

// Value j of a row of any float or block dtype, whose values or blocks are `stride` bytes apart.
DEVICE float value_in_row(u32 dtype, const char* row, u64 stride, u64 j) {
    if (is_float(dtype)) return load(dtype, row + j * stride);
    u32 shift = block_len(dtype) == 32 ? 5 : block_len(dtype) == 128 ? 7 : 8;
    const u8* b = (const u8*)row + (j >> shift) * stride;
    u32 i = j & (block_len(dtype) - 1);
    u16 d = dtype == MXFP4 ? power_bits(b[0]) : bits_at(b + d_at(dtype));
    u16 m = has_offset(dtype) ? bits_at(b + d_at(dtype) + 2) : 0;
    return value_of(dtype, d, m, multipliers(dtype, b, i), code_of(dtype, b, i));
}
