// The private layout of quantised weights: the units of blocks.glsl, aligned and interleaved.
//
// Rows come in *bands* of 16. A band holds one record for each unit of a row, and then, if blocks
// have 256 values, one word for each block and row. In a record every field is an array over the
// 16 rows, so that 16 neighbouring threads read one run of memory:
//
//     | 4-bit plane | 4-bit plane | 2-bit plane | 1-bit plane | header.x      |
//     | 16 x uvec4  | 16 x uvec4  | 16 x uvec2  | 16 x uint   | 16 x 2 or 4 B |
//
// A format has the planes that add up to its code's bits, lowest bits first. A plane of width w
// holds 8 / w of the unit's words in each of its own, so one shift and one mask extract four codes.
// Codes of 8 bits fill the two widest planes as they are. backends/vulkan/src/pack.rs has the sizes.
#ifndef PACKED_GLSL
#define PACKED_GLSL

#include "blocks.glsl"

const uint BAND_ROWS = 16;

struct PackedUnit {
    uvec4 fours, more_fours;
    uvec2 twos;
    uint ones;
    uvec2 header;
    uint header_shift;  // to this row's half of header.x
};

// Where each field of one row's unit lies in its band.
struct UnitOffsets { uint fours, more_fours, twos, ones, own_header, block_header; };

bool has_wide_header(uint dtype) { return dtype == Q4_1 || dtype == Q5_1; }

UnitOffsets unit_offsets(uint dtype, uint units, uint row_in_band, uint unit) {
    uint bits = format_of(dtype).bits, header_bytes = has_wide_header(dtype) ? 4 : 2;
    uint per_bit = 4 * BAND_ROWS, record = bits * per_bit + header_bytes * BAND_ROWS;
    uint start = unit * record;
    return UnitOffsets(
        start + 16 * row_in_band,
        start + 4 * per_bit + 16 * row_in_band,
        start + (bits & 4) * per_bit + 8 * row_in_band,
        start + (bits & 6) * per_bit + 4 * row_in_band,
        start + bits * per_bit + header_bytes * row_in_band,
        units * record + 4 * (unit / 8 * BAND_ROWS + row_in_band));
}

// It loads whole words and does nothing with them, so that the caller need not wait for them yet.
PackedUnit load_packed_unit(uint dtype, uint64_t band, uint units, uint row_in_band, uint unit) {
    Format format = format_of(dtype);
    UnitOffsets at = unit_offsets(dtype, units, row_in_band, unit);
    PackedUnit packed = PackedUnit(uvec4(0), uvec4(0), uvec2(0), 0, uvec2(0), row_in_band % 2 * 16);
    if (format.bits >= 4) packed.fours = U32x4s(band + at.fours).at[0];
    if (format.bits == 8) packed.more_fours = U32x4s(band + at.more_fours).at[0];
    if ((format.bits & 2) != 0) packed.twos = U32x2s(band + at.twos).at[0];
    if ((format.bits & 1) != 0) packed.ones = U32s(band + at.ones).at[0];
    packed.header.x = U32s(band + (at.own_header & ~3)).at[0];
    if (format.units == 8) packed.header.y = U32s(band + at.block_header).at[0];
    return packed;
}

// The same unit, gathered from a row of GGUF blocks.
PackedUnit pack_unit(uint dtype, uint64_t row, uint unit) {
    uint bits = format_of(dtype).bits;
    PackedUnit packed = PackedUnit(uvec4(0), uvec4(0), uvec2(0), 0, block_header(dtype, row, unit), 0);
    [[unroll]] for (uint word = 0; word < 8; word++) {
        uint codes = block_codes(dtype, row, unit, word);
        if (bits < 8) packed.fours[word / 2] |= byte_fields(codes, 0, 4) << word % 2 * 4;
        else if (word < 4) packed.fours[word % 4] = codes;
        else packed.more_fours[word % 4] = codes;
        packed.twos[word / 4] |= byte_fields(codes, bits & 4, 2) << word % 4 * 2;
        packed.ones |= byte_fields(codes, bits & 6, 1) << word;
    }
    return packed;
}

Scales packed_scales(uint dtype, PackedUnit packed) {
    uint own = has_wide_header(dtype) ? packed.header.x : packed.header.x >> packed.header_shift & 0xffff;
    return header_scales(dtype, uvec2(own, packed.header.y));
}

uint packed_codes(uint dtype, PackedUnit packed, uint word) {
    uint bits = format_of(dtype).bits, codes = 0;
    if (bits == 8) return word < 4 ? packed.fours[word % 4] : packed.more_fours[word % 4];
    if ((bits & 4) != 0) codes |= byte_fields(packed.fours[word / 2], word % 2 * 4, 4);
    if ((bits & 2) != 0) codes |= byte_fields(packed.twos[word / 4], word % 4 * 2, 2) << (bits & 4);
    if ((bits & 1) != 0) codes |= byte_fields(packed.ones, word, 1) << (bits & 6);
    return codes;
}

#endif
