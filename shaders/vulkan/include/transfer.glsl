// What the shaders that change a dtype share. Each serves `cast`, and with ids that choose the
// rows of its source or its target, `get_rows` or `set_rows`.
#ifndef TRANSFER_GLSL
#define TRANSFER_GLSL

#define PUSHED_PARAMS View source, ids, target; Walk walk; uint64_t rows, row_bytes;
#include "quads.glsl"

layout(constant_id = 0) const uint FROM = F32;
layout(constant_id = 1) const uint TO = F32;
layout(constant_id = 2) const uint IDS = ABSENT;
layout(constant_id = 3) const bool SCATTERS = false;

// This thread's rows and its index along them, and whether it has any.
bool find_rows(out Row source, out Row target, out uint index) {
    uvec4 at;
    if (!thread_point(p.walk, at)) return false;
    source = row_of(p.source, at);
    target = row_of(p.target, at);
    index = at.x;
    if (IDS == ABSENT) return true;
    int64_t id = load_int(IDS, address_of(p.ids, at));
    if (SCATTERS) target.start += uint64_t(id) * p.row_bytes;
    else source.start += uint64_t(id) * p.row_bytes;
    if (uint64_t(id) < p.rows) return true;
    if (!SCATTERS || id != -1) report_bad_index();
    return false;
}

#endif
