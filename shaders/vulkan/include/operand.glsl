// Reads the rows of a product's or attention's operand, whatever its dtype and layout.
#ifndef OPERAND_GLSL
#define OPERAND_GLSL

#include "packed.glsl"

// In place of the dtype of an optional tensor that is left out.
const uint ABSENT = 255;

// How a row is read. The host's side is backends/vulkan/src/kernels/operand.rs.
const uint STRIDED = 0;  // floats a step apart, or GGUF blocks
const uint VECTORS = 1;  // floats, in aligned runs of 8
const uint PACKED = 2;   // the layout of packed.glsl

struct Row {
    uint dtype, access;  // both constant
    uint64_t start;      // of the band, if it is packed
    uint in_band;
    uint len;
    uint step;
};

// Row `index` of a matrix. `pitch` is the bytes between rows, or between bands if it is packed.
Row row_of(uint dtype, uint access, uint64_t matrix, uint pitch, uint index, uint len, uint step) {
    uint64_t start = matrix + uint64_t(access == PACKED ? index / BAND_ROWS : index) * pitch;
    return Row(dtype, access, start, index % BAND_ROWS, len, step);
}

// A row of floats that lie next to each other.
Row dense_row(uint dtype, uint access, uint64_t start, uint len) {
    return Row(dtype, access, start, 0, len, element_size(dtype));
}

PackedUnit fetch_unit(Row row, uint unit) {
    if (row.access != PACKED) return pack_unit(row.dtype, row.start, unit);
    return load_packed_unit(row.dtype, row.start, row.len / UNIT, row.in_band, unit);
}

// Eight values as they arrived. Keeping `fetch_eight` and `widen` apart lets a kernel start many
// loads before it waits for the first.
struct Eight { uvec4 low, high; };

// The values from `index` on, which is a multiple of 8 inside the row. Past its end they are zero.
Eight fetch_eight(Row row, uint index) {
    if (row.access == VECTORS) {
        U32x4s words = U32x4s(row.start + uint64_t(index) * element_size(row.dtype));
        return Eight(words.at[0], row.dtype == F32 ? words.at[1] : uvec4(0));
    }
    mat2x4 values = mat2x4(0);
    if (is_float(row.dtype)) {
        [[unroll]] for (uint i = 0; i < 8; i++) {
            uint64_t address = row.start + uint64_t(index + i) * row.step;
            if (index + i < row.len) values[i / 4][i % 4] = load_float(row.dtype, address);
        }
    } else if (row.access == PACKED) {
        PackedUnit unit = fetch_unit(row, index / UNIT);
        Scales scales = header_scales(row.dtype, unit.header);
        [[unroll]] for (uint i = 0; i < 2; i++) {
            uint word = index % UNIT / 4 + i;
            values[i] = word_values(row.dtype, packed_codes(row.dtype, unit, word), scales, word);
        }
    } else {
        [[unroll]] for (uint i = 0; i < 2; i++) {
            values[i] = load_block_values(row.dtype, row.start, index + 4 * i);
        }
    }
    return Eight(floatBitsToUint(values[0]), floatBitsToUint(values[1]));
}

mat2x4 widen(uint dtype, uint access, Eight eight) {
    if (access != VECTORS || dtype == F32) {
        return mat2x4(uintBitsToFloat(eight.low), uintBitsToFloat(eight.high));
    }
    uvec4 pairs = eight.low;
    return mat2x4(unpack_pair(dtype, pairs.x), unpack_pair(dtype, pairs.y),
                  unpack_pair(dtype, pairs.z), unpack_pair(dtype, pairs.w));
}

mat2x4 load_eight(Row row, uint index) {
    return widen(row.dtype, row.access, fetch_eight(row, index));
}

// `sum` plus the dot product.
float add_dot(float sum, vec4 a, vec4 b) {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

float add_dot(float sum, mat2x4 a, mat2x4 b) { return add_dot(add_dot(sum, a[0], b[0]), a[1], b[1]); }

// The bits of the largest magnitude. As integers they order like the floats, with NaN last.
uint largest_magnitude(mat2x4 values) {
    uvec4 bits = max(floatBitsToUint(values[0]) & 0x7fffffffu, floatBitsToUint(values[1]) & 0x7fffffffu);
    return max(max(bits.x, bits.y), max(bits.z, bits.w));
}

// Reads the id at `address`. It is false, and the run fails, unless the id is below `limit`.
bool load_id(uint dtype, uint64_t address, uint limit, out uint id) {
    int64_t value = load_int(dtype, address);
    id = uint(value);
    if (uint64_t(value) < limit) return true;
    report_bad_index();
    return false;
}

#endif
