// The parameters of matvec.glsl, and how it reads x. Pitches are in bytes, but for the addend's.
#define PUSHED_PARAMS \
    uint64_t w, w_up, x, gain, out_rows; \
    uint64_t side; /* the addend, or the positions */ \
    uint64_t factors; \
    uint64_t ids; /* of experts if there are batches, or else of the rows to store to */ \
    uint m, k, w_pitch, x_pitch, addend_pitch; \
    uint inner_batches; /* 0 if there are no batches */ \
    uint x_outer_pitch, x_inner_pitch; \
    uint id_pitch, id_limit; \
    uint small_fields; \
    float eps;
#include "operand.glsl"

layout(constant_id = 0) const uint W_TYPE = F16;
layout(constant_id = 1) const uint W_ACCESS = VECTORS;
layout(constant_id = 2) const uint X_TYPE = F32;
layout(constant_id = 3) const uint X_ACCESS = VECTORS;
layout(constant_id = 4) const uint COLUMNS = 1;  // a power of two
layout(constant_id = 5) const uint ROWS = 16;
layout(constant_id = 6) const uint UNROLL = 4;
layout(constant_id = 7) const uint CHUNK = 64;  // a multiple of SLICES * UNROLL
layout(constant_id = 8) const uint GAIN_TYPE = ABSENT;
layout(constant_id = 9) const uint MATRICES = 1;  // two for a GLU
layout(constant_id = 10) const uint POSITION_TYPE = ABSENT;
layout(constant_id = 11) const uint HEAD_LEN = 2;
layout(constant_id = 12) const uint ROPE_DIMS = 2;
layout(constant_id = 13) const float TURNS_HIGH = 0;
layout(constant_id = 14) const float TURNS_LOW = 0;
layout(constant_id = 15) const float RATIO_HIGH = 0;
layout(constant_id = 16) const float RATIO_LOW = 0;
#define ROPE_FREQUENCIES vec4(TURNS_HIGH, TURNS_LOW, RATIO_HIGH, RATIO_LOW)

// Push constants are scarce, so these share a word.
uint small_field(int first, int bits) { return bitfieldExtract(p.small_fields, first, bits); }
uint tile_count() { return small_field(0, 3); }
uint column_count() { return COLUMNS == 1 ? 1 : small_field(3, 4); }
uint x_form() { return small_field(7, 7); }
uint out_type() { return small_field(14, 5); }
uint id_type() { return small_field(19, 5); }
uint glu_kind() { return small_field(24, 2); }
bool adds_per_expert() { return small_field(26, 1) != 0; }

// The neighbouring threads that stage one column.
const uint STAGERS = THREADS / COLUMNS;

// Eight values of x, times their gain. Their squares, before the gain, are added to `squares`.
mat2x4 load_input(Row x, uint index, inout float squares) {
    mat2x4 values = load_floats(x, index);
    if (GAIN_TYPE == ABSENT) return values;
    squares = add_dot(squares, values, values);
    return matrixCompMult(values, load_floats(dense_row(GAIN_TYPE, VECTORS, p.gain, p.k), index));
}
