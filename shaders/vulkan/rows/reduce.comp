// One number from each row: its sum, its mean, its largest value, or that value's index. With
// `other`, the sum is of their products.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "rows.glsl"

const uint SUM = 0, MEAN = 1, MAX = 2, ARGMAX = 3;
layout(constant_id = 5) const uint KIND = SUM;

uvec2 best_key() {
    uvec2 best = LAST_KEY;
    if (PHASE == APPLY) {
        FOR_PARTS(i) best = first_of(best, partial_bits(i));
    } else {
        // Past the end the last value repeats, and loses the tie.
        FOR_QUADS(i) {
            vec4 quad = load_x(i);
            [[unroll]] for (uint j = 0; j < 4; j++) {
                best = first_of(best, key_of(quad[j], i + j, true));
            }
        }
    }
    return team_first(best);
}

float part_dot() {
    vec4 sums = vec4(0);
    FOR_QUADS(i) sums += within(i, load_x(i) * load_other(i));
    return team_sum(sum_of(sums));
}

void main() {
    if (!find_part() || (PHASE == APPLY && part != 0)) return;
    uvec2 found;
    if (KIND >= MAX) found = best_key();
    else if (PHASE == APPLY) found = floatBitsToUint(partial_sum(p.walk.extents.x)).xx;
    else found = floatBitsToUint(OTHER == ABSENT ? part_sum() : part_dot()).xx;
    if (PHASE == MEASURE) {
        store_partial_bits(found);
    } else if (member_id() == 0) {
        if (KIND == MAX) F32s(y_row.start).at[0] = value_of_descending(found);
        else if (KIND != MEAN) U32s(y_row.start).at[0] = found.y;
        else F32s(y_row.start).at[0] = p.len == 0 ? NAN : uintBitsToFloat(found.y) / float(p.len);
    }
}
