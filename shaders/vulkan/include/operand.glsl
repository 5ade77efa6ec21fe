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

// A dtype and an access as two arguments: the constants or, if that dtype is ANY, those in the
// parameter `form`, which is a dtype plus 64 for VECTORS.
#define FORM(dtype, access, form) \
    EITHER(dtype, form & 63), (dtype != ANY ? access : (form & 64) != 0 ? VECTORS : STRIDED)

struct Row {
    uint dtype, access;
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

PackedUnit fetch_packed_unit(Row row, uint unit) {
    return load_packed_unit(row.dtype, row.start, row.len / UNIT, row.in_band, unit);
}

// Drivers inline before they fold arguments. With macros that choose by constants, they drop the
// decoders that a kernel does not need before that.
#define FETCH_UNIT(access, row, unit) \
    (access == PACKED ? fetch_packed_unit(row, unit) : pack_unit(row.dtype, row.start, unit))

// Eight values as they arrived. Keeping the fetch and `widen` apart lets a kernel start many
// loads before it waits for the first.
struct Eight { uvec4 low, high; };
const Eight ZEROS = Eight(uvec4(0), uvec4(0));

// The floats from `index` on, which is a multiple of 8 inside the row. Past its end they are zero.
Eight fetch_floats(Row row, uint index) {
    if (row.access == VECTORS) {
        U32x4s words = U32x4s(row.start + uint64_t(index) * element_size(row.dtype));
        return Eight(words.at[0], row.dtype == F32 ? words.at[1] : uvec4(0));
    }
    float values[8];
    [[unroll]] for (uint i = 0; i < 8; i++) {
        values[i] = index + i < row.len ? load_float(row.dtype, row.start + uint64_t(index + i) * row.step) : 0;
    }
    vec4 low = vec4(values[0], values[1], values[2], values[3]), high = vec4(values[4], values[5], values[6], values[7]);
    return Eight(floatBitsToUint(low), floatBitsToUint(high));
}

// The same from a row of GGUF blocks.
Eight fetch_blocks(Row row, uint index) {
    uint unit = index / UNIT;
    Scales scales = header_scales(row.dtype, block_header(row.dtype, row.start, unit));
    uvec4 fours[2];
    [[unroll]] for (uint i = 0; i < 2; i++) {
        uint word = index % UNIT / 8 * 2 + i;
        fours[i] = floatBitsToUint(word_values(row.dtype, block_codes(row.dtype, row.start, unit, word), scales, word));
    }
    return Eight(fours[0], fours[1]);
}

// And from a packed row.
Eight fetch_packed(Row row, uint index) {
    PackedUnit packed = fetch_packed_unit(row, index / UNIT);
    Scales scales = packed_scales(row.dtype, packed);
    uvec4 fours[2];
    [[unroll]] for (uint i = 0; i < 2; i++) {
        uint word = index % UNIT / 8 * 2 + i;
        fours[i] = floatBitsToUint(word_values(row.dtype, packed_codes(row.dtype, packed, word), scales, word));
    }
    return Eight(fours[0], fours[1]);
}

Eight fetch_any(Row row, uint index) {
    return is_float(row.dtype) ? fetch_floats(row, index) : fetch_blocks(row, index);
}

#define IS_FLOAT(dtype) (dtype == F32 || dtype == F16 || dtype == BF16)
#define FETCH_EIGHT(DTYPE, ACCESS, row, index) \
    (ACCESS == PACKED ? fetch_packed(row, index) \
     : IS_FLOAT(DTYPE) ? fetch_floats(row, index) \
     : DTYPE != ANY ? fetch_blocks(row, index) : fetch_any(row, index))

mat2x4 widen(uint dtype, uint access, Eight eight) {
    if (access != VECTORS || dtype == F32) {
        return mat2x4(uintBitsToFloat(eight.low), uintBitsToFloat(eight.high));
    }
    uvec4 pairs = eight.low;
    return mat2x4(unpack_pair(dtype, pairs.x), unpack_pair(dtype, pairs.y),
                  unpack_pair(dtype, pairs.z), unpack_pair(dtype, pairs.w));
}

mat2x4 load_floats(Row row, uint index) {
    return widen(row.dtype, row.access, fetch_floats(row, index));
}

uvec4 to_halves(mat2x4 eight) {
    f16vec4 low = f16vec4(eight[0]), high = f16vec4(eight[1]);
    return uvec4(packFloat2x16(low.xy), packFloat2x16(low.zw), packFloat2x16(high.xy), packFloat2x16(high.zw));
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
