// Rewrites rows of GGUF blocks in the layout of packed.glsl. A thread moves one unit.
#version 460
#extension GL_GOOGLE_include_directive : require

#define PUSHED_PARAMS uint64_t source, bands; uint rows, units, source_row_bytes, band_bytes;
#include "packed.glsl"

layout(constant_id = 0) const uint DTYPE = Q4_0;

void main() {
    uint index = group_id() * THREADS + gl_LocalInvocationIndex;
    uint row_in_band = index % BAND_ROWS, unit = index / BAND_ROWS % p.units;
    uint band_index = index / BAND_ROWS / p.units, row = band_index * BAND_ROWS + row_in_band;
    if (row >= p.rows) return;
    uint64_t source = p.source + uint64_t(row) * p.source_row_bytes;
    uint64_t band = p.bands + uint64_t(band_index) * p.band_bytes;
    Format format = format_of(DTYPE);
    uint bits = format.bits;

    PackedUnit packed = pack_unit(DTYPE, source, unit);
    UnitOffsets at = unit_offsets(DTYPE, p.units, row_in_band, unit);
    if (bits >= 4) U32x4s(band + at.fours).at[0] = packed.fours;
    if (bits == 8) U32x4s(band + at.more_fours).at[0] = packed.more_fours;
    if ((bits & 2) != 0) U32x2s(band + at.twos).at[0] = packed.twos;
    if ((bits & 1) != 0) U32s(band + at.ones).at[0] = packed.ones;
    if (has_wide_header(DTYPE)) U32s(band + at.own_header).at[0] = packed.header.x;
    else U16s(band + at.own_header).at[0] = uint16_t(packed.header.x);
    if (format.units == 8 && unit % 8 == 0) U32s(band + at.block_header).at[0] = packed.header.y;
}
