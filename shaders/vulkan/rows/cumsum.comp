// The running sum along each row. A part starts from the sum of the parts before it.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "rows.glsl"

void main() {
    if (!find_part()) return;
    if (PHASE == MEASURE) {
        store_partial(vec2(part_sum()));
        return;
    }
    float carried = PHASE == APPLY ? partial_sum(part) : 0.0;
    for (uint first = begin; first < end; first += 4 * TEAM) {
        uint index = first + 4 * member_id();
        vec4 sums = index < end ? within(index, load_x(index)) : vec4(0);
        [[unroll]] for (uint i = 1; i < 4; i++) sums[i] += sums[i - 1];
        vec2 before_and_all = team_scan(sums.w);
        if (index < end) store_y(index, carried + (before_and_all.x + sums));
        carried += before_and_all.y;
    }
}
