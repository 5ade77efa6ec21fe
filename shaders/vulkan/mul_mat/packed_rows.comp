// `get_rows` from a packed matrix, such as a tied embedding. A thread decodes eight values.
#version 460
#extension GL_GOOGLE_include_directive : require

#define PUSHED_PARAMS uint64_t table, ids, out_rows; uint rows, len, band_bytes, id_step;
#include "operand.glsl"

layout(constant_id = 0) const uint DTYPE = Q4_0;
layout(constant_id = 1) const uint ID_TYPE = I32;

void main() {
    uint groups_per_row = ceil_div(p.len / 8, THREADS), slot = group_id() / groups_per_row, id;
    uint index = 8 * (group_id() % groups_per_row * THREADS + gl_LocalInvocationIndex);
    if (index >= p.len || !load_id(ID_TYPE, p.ids + uint64_t(slot) * p.id_step, p.rows, id)) return;
    Eight values = fetch_packed(row_of(DTYPE, PACKED, p.table, p.band_bytes, id, p.len, 0), index);
    U32x4s target = U32x4s(p.out_rows + 4 * (uint64_t(slot) * p.len + index));
    target.at[0] = values.low;
    target.at[1] = values.high;
}
