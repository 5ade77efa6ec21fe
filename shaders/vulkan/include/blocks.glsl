// The one decoder of each block format.
//
// Every format is read in *units* of 32 values, and a unit in 8 *words* of 4 values:
//
//     value = scale * (level(code) - zero) - bias
//
// A code has 1 to 8 bits. Each half of a unit has its own scale and bias, which come from the
// unit's *header*: its own field (x), and the field that a block of 256 values shares (y).
// `block_codes` and `block_header` read these from GGUF's layout, and packed.glsl from ours.
#ifndef BLOCKS_GLSL
#define BLOCKS_GLSL

#include "dtypes.glsl"

const uint Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q2_K = 10, Q3_K = 11, Q4_K = 12,
           Q5_K = 13, Q6_K = 14, IQ4_NL = 20, IQ4_XS = 23, MXFP4 = 39, Q1_0 = 41;

const uint UNIT = 32;
const uint EACH_BYTE = 0x01010101u;

struct Format {
    uint bytes;  // in a block
    uint units;  // in a block
    uint bits;   // in a code
    uint zero;
};

Format format_of(uint dtype) {
    switch (dtype) {
    case Q4_0: return Format(18, 1, 4, 8);
    case Q4_1: return Format(20, 1, 4, 0);
    case Q5_0: return Format(22, 1, 5, 16);
    case Q5_1: return Format(24, 1, 5, 0);
    case Q8_0: return Format(34, 1, 8, 0);
    case Q2_K: return Format(84, 8, 2, 0);
    case Q3_K: return Format(110, 8, 3, 4);
    case Q4_K: return Format(144, 8, 4, 0);
    case Q5_K: return Format(176, 8, 5, 0);
    case Q6_K: return Format(210, 8, 6, 32);
    case IQ4_NL: return Format(18, 1, 4, 0);
    case IQ4_XS: return Format(136, 8, 4, 0);
    case MXFP4: return Format(17, 1, 4, 0);
    default: return Format(18, 4, 1, 1);  // Q1_0
    }
}

uint load_u8(uint64_t block, uint at) { return uint(U8s(block + at).at[0]); }
uint load_u16(uint64_t block, uint at) { return uint(U16s(block + at).at[0]); }

// A block is only as aligned as its size.
uint load_u32(uint block_bytes, uint64_t block, uint at) {
    if (block_bytes % 4 == 0) return U32s(block + at).at[0];
    if (block_bytes % 2 == 0) return load_u16(block, at) | load_u16(block, at + 2) << 16;
    return load_u8(block, at) | load_u8(block, at + 1) << 8 | load_u8(block, at + 2) << 16
        | load_u8(block, at + 3) << 24;
}

// The `width` bits from `shift` up, of each byte.
uint byte_fields(uint word, uint shift, uint width) {
    return word >> shift & EACH_BYTE * ((1u << width) - 1);
}

// Bits 4 * word to 4 * word + 3, one in each byte.
uint spread_bits(uint bits, uint word) { return (bits >> 4 * word & 15) * 0x00204081u & EACH_BYTE; }

// Where a block keeps some bits of four neighbouring codes: in each byte of the word at `offset`.
struct Field { uint offset, shift, width; };

// The low bits of word `word` of unit `u` of a block.
Field low_field(uint dtype, uint u, uint word) {
    uint at = 4 * word, nibbles = dtype == IQ4_XS ? 8 + 16 * u : format_of(dtype).bytes - 16;
    switch (dtype) {
    case Q8_0: return Field(2 + at, 0, 8);
    case Q2_K: return Field(16 + u / 4 * 32 + at, u % 4 * 2, 2);
    case Q3_K: return Field(32 + u / 4 * 32 + at, u % 4 * 2, 2);
    case Q4_K: return Field(16 + u / 2 * 32 + at, u % 2 * 4, 4);
    case Q5_K: return Field(48 + u / 2 * 32 + at, u % 2 * 4, 4);
    case Q6_K: return Field(u / 4 * 64 + u % 2 * 32 + at, u % 4 / 2 * 4, 4);
    case Q1_0: return Field(0, 0, 0);
    default: return Field(nibbles + at % 16, word / 4 * 4, 4);
    }
}

// The bits above those. A width of 0 stands for a word with one bit for each value of the unit.
Field high_field(uint dtype, uint u, uint word) {
    switch (dtype) {
    case Q3_K: return Field(4 * word, u, 1);
    case Q5_K: return Field(16 + 4 * word, u, 1);
    case Q6_K: return Field(128 + u / 4 * 32 + 4 * word, u % 4 * 2, 2);
    case Q1_0: return Field(2 + 4 * u, 0, 0);
    default: return Field(format_of(dtype).bytes - 20, 0, 0);  // Q5_0 and Q5_1
    }
}

// The codes of word `word` of unit `unit` of the row at `row`, one in each byte.
uint block_codes(uint dtype, uint64_t row, uint unit, uint word) {
    Format format = format_of(dtype);
    uint64_t block = row + uint64_t(unit / format.units) * format.bytes;
    Field low = low_field(dtype, unit % format.units, word), high = high_field(dtype, unit % format.units, word);
    uint codes = byte_fields(load_u32(format.bytes, block, low.offset), low.shift, low.width);
    if (low.width == format.bits) return codes;
    uint more = load_u32(format.bytes, block, high.offset);
    return codes | (high.width == 0 ? spread_bits(more, word) : byte_fields(more, high.shift, high.width)) << low.width;
}

// The header of a unit. Scales of 6 bits, which GGUF scatters, come back one in each byte of x.
uvec2 block_header(uint dtype, uint64_t row, uint unit) {
    Format format = format_of(dtype);
    uint64_t block = row + uint64_t(unit / format.units) * format.bytes;
    uint u = unit % format.units;
    switch (dtype) {
    case Q4_1: case Q5_1: return uvec2(U32s(block).at[0], 0);
    case Q2_K: return uvec2(load_u16(block, 2 * u), U32s(block).at[20]);
    case Q3_K: {
        uint low = byte_fields(load_u16(block, 96 + u % 4 * 2), u / 4 * 4, 4);
        uint high = byte_fields(load_u16(block, 104 + u % 2 * 2), u / 2 * 2, 2);
        return uvec2(low | high << 4, load_u16(block, 108));
    }
    case Q4_K: case Q5_K: {
        uvec4 head = U32x4s(block).at[0];
        uvec3 bytes = head.yzw >> u % 4 * 8 & 255;
        uvec2 own = u < 4 ? bytes.xy & 63 : uvec2(bytes.z & 15, bytes.z >> 4) | bytes.xy >> 6 << 4;
        return uvec2(own.x | own.y << 8, head.x);
    }
    case Q6_K: return uvec2(load_u16(block, 192 + 2 * u), load_u16(block, 208));
    case IQ4_XS: {
        uvec2 head = U32x2s(block).at[0];
        return uvec2(head.y >> 4 * u & 15 | (head.x >> 16 + 2 * u & 3) << 4, head.x & 0xffff);
    }
    case MXFP4: return uvec2(load_u8(block, 0), 0);
    default: return uvec2(load_u16(block, 0), 0);
    }
}

// For the first and the second half of a unit.
struct Scales { vec2 scale, bias; };

bool has_bias(uint dtype) {
    return dtype == Q4_1 || dtype == Q5_1 || dtype == Q2_K || dtype == Q4_K || dtype == Q5_K;
}

Scales header_scales(uint dtype, uvec2 header) {
    vec2 own = unpack_pair(F16, header.x), d = unpack_pair(F16, header.y);
    uvec2 bytes = uvec2(header.x & 255, header.x >> 8);
    switch (dtype) {
    case Q4_1: case Q5_1: return Scales(own.xx, -own.yy);
    case Q2_K: return Scales(d.x * vec2(bytes & 15), d.y * vec2(bytes >> 4));
    case Q3_K: case IQ4_XS:
        return Scales(d.x * vec2(ivec2(dtype == Q3_K ? bytes : bytes.xx) - 32), vec2(0));
    case Q4_K: case Q5_K: return Scales(vec2(d.x * float(bytes.x)), vec2(d.y * float(bytes.y)));
    case Q6_K: return Scales(d.x * vec2(ivec2(bytes << 24) >> 24), vec2(0));
    case MXFP4: {  // half of 2^(e - 127), since the levels are doubled to be integers
        uint e = header.x;
        return Scales(vec2(uintBitsToFloat(e < 2 ? 0x00200000u << e : e - 1 << 23)), vec2(0));
    }
    default: return Scales(own.xx, vec2(0));
    }
}

// Whether `code_levels` can be negative.
bool has_signed_levels(uint dtype) {
    return dtype == Q8_0 || dtype == IQ4_NL || dtype == IQ4_XS || dtype == MXFP4;
}

// The levels of four codes, as signed bytes.
uint code_levels(uint dtype, uint codes) {
    if (dtype == Q1_0) return codes << 1;
    if (dtype == Q8_0 || !has_signed_levels(dtype)) return codes;
    uvec4 table = dtype == MXFP4 ? uvec4(0x03020100u, 0x0c080604u, 0xfdfeff00u, 0xf4f8fafcu)
                                 : uvec4(0xbfad9881u, 0xf6eaddcfu, 0x26190d01u, 0x71594535u);
    uint levels = 0;
    [[unroll]] for (uint shift = 0; shift < 32; shift += 8) {
        uint code = codes >> shift;
        uvec2 pair = (code & 8) == 0 ? table.xy : table.zw;
        levels |= (((code & 4) == 0 ? pair.x : pair.y) >> (code & 3) * 8 & 255) << shift;
    }
    return levels;
}

// The four values of word `word`, rounded as the `gguf` package rounds them.
vec4 word_values(uint dtype, uint codes, Scales scales, uint word) {
    ivec4 levels = ivec4(code_levels(dtype, codes)) << ivec4(24, 16, 8, 0) >> 24;
    vec2 own = word < 4 ? vec2(scales.scale.x, scales.bias.x) : vec2(scales.scale.y, scales.bias.y);
    precise vec4 values = own.x * vec4(levels - int(format_of(dtype).zero));
    if (has_bias(dtype)) values -= own.y;
    return values;
}

// Values `index` to `index + 3` of the row of blocks at `row`; `index` is a multiple of 4.
vec4 load_block_values(uint dtype, uint64_t row, uint index) {
    uint unit = index / UNIT, word = index % UNIT / 4;
    Scales scales = header_scales(dtype, block_header(dtype, row, unit));
    return word_values(dtype, block_codes(dtype, row, unit, word), scales, word);
}

#endif
