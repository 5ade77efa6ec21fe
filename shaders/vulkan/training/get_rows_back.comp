// Sums the rows of a gradient by their ids, into a table of zeros. A subgroup takes some columns of
// one row. If no earlier row has its id, it adds up all that have, in order, so no two write the
// same place and the result is the same in every run.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "quads.glsl"
#include "team.glsl"

layout(constant_id = 1) const uint GRAD = F32;
layout(constant_id = 2) const uint IDS = I32;

// Along x, the views step from row to row.
PARAMS {
    View grad, ids, table;
    Walk walk;
    uint count, columns, column_stride;
    uint64_t table_rows;
} p;

void main() {
    uvec4 at;
    if (!point_of(p.walk, team_id(), at)) return;
    uint pieces = ceil_div(p.columns, 4 * TEAM), own = at.x / pieces;
    uint column = 4 * (at.x % pieces * TEAM + member_id());
    Row ids = row_of(p.ids, at), grads = row_of(p.grad, at);
    int64_t id = load_int(IDS, address_in(ids, own));
    if (uint64_t(id) >= p.table_rows) {
        report_bad_index();
        return;
    }
    vec4 sum = vec4(0);
    for (uint first = 0; first < p.count; first += TEAM) {
        uint row = first + member_id();
        bool matches = row < p.count && load_int(IDS, address_in(ids, row)) == id;
        while (subgroupAny(matches)) {
            uint next = subgroupMin(matches ? row : ~0u);
            if (next < own) return;
            Row grad = Row(address_in(grads, next), p.column_stride);
            sum += load_quad(GRAD, false, grad, column, p.columns);
            matches = matches && row != next;
        }
    }
    Row table = row_of(p.table, at);
    store_quad(F32, false, Row(table.start + uint64_t(id) * table.stride, 4), column, p.columns, sum);
}
