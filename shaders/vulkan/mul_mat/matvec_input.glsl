// The parameters of matvec.glsl, and how it reads x. Pitches are in bytes, but for the addend's.
#define PUSHED_PARAMS \
    uint64_t w, w_up, x, gain, out_rows; \
    uint64_t side; /* the addend, or the positions */ \
    uint64_t factors, ids; \
    uint m, k, w_pitch, x_pitch, addend_pitch; \
    uint inner_batches, x_outer_pitch, x_inner_pitch; \
    uint id_pitch, id_limit; \
    uint tiles; \
    float eps;
#include "operand.glsl"

layout(constant_id = 0) const uint W_TYPE = F16;
layout(constant_id = 1) const uint W_ACCESS = VECTORS;
layout(constant_id = 2) const uint X_TYPE = F32;
layout(constant_id = 3) const uint X_ACCESS = VECTORS;
layout(constant_id = 4) const uint COLUMNS = 1;
layout(constant_id = 5) const uint ROWS = 16;
layout(constant_id = 6) const uint UNROLL = 4;
layout(constant_id = 7) const uint CHUNK = 64;  // a multiple of SLICES * UNROLL
layout(constant_id = 8) const bool BATCHED = false;
layout(constant_id = 9) const uint ID_TYPE = ABSENT;  // of experts if BATCHED, of rows if SCATTERS
layout(constant_id = 10) const bool SCATTERS = false;
layout(constant_id = 11) const uint OUT_TYPE = F32;
layout(constant_id = 12) const uint GAIN_TYPE = ABSENT;
layout(constant_id = 13) const uint GLU = 0;
layout(constant_id = 14) const bool ADDS = false;
layout(constant_id = 15) const bool ADDS_PER_EXPERT = false;
layout(constant_id = 16) const uint POSITION_TYPE = ABSENT;
layout(constant_id = 17) const uint HEAD_LEN = 2;
layout(constant_id = 18) const uint ROPE_DIMS = 2;
layout(constant_id = 19) const float TURNS_HIGH = 0;
layout(constant_id = 20) const float TURNS_LOW = 0;
layout(constant_id = 21) const float RATIO_HIGH = 0;
layout(constant_id = 22) const float RATIO_LOW = 0;
#define ROPE_FREQUENCIES vec4(TURNS_HIGH, TURNS_LOW, RATIO_HIGH, RATIO_LOW)

// Eight values of x, times their gain. Their squares, before the gain, are added to `squares`.
mat2x4 load_input(Row x, uint index, inout float squares) {
    mat2x4 values = load_floats(x, index);
    if (GAIN_TYPE == ABSENT) return values;
    squares = add_dot(squares, values, values);
    return matrixCompMult(values, load_floats(dense_row(GAIN_TYPE, VECTORS, p.gain, p.k), index));
}
