// The gradient of `rms_norm` or of `soft_max`. x is the result's gradient; `other` is the norm's
// input or the softmax's result, and `attr` its eps or its scale.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "rows.glsl"

layout(constant_id = 5) const bool OF_SOFT_MAX = false;

void main() {
    if (!find_part()) return;
    // The dot products of `other` with the gradient and with itself.
    vec2 dots = vec2(0);
    if (PHASE == APPLY) {
        FOR_PARTS(i) dots += partial(i);
    } else {
        FOR_QUADS(i) {
            vec4 other = within(i, load_other(i));
            dots += vec2(dot(within(i, load_x(i)), other), dot(other, other));
        }
    }
    dots = team_sum(dots);
    if (PHASE == MEASURE) {
        store_partial(dots);
    } else if (OF_SOFT_MAX) {
        FOR_QUADS(i) store_y(i, p.attr * load_other(i) * (load_x(i) - dots.x));
    } else {
        float square = dots.y / float(p.len) + p.attr, along = dots.x / float(p.len) / square;
        FOR_QUADS(i) store_y(i, (load_x(i) - load_other(i) * along) * inversesqrt(square));
    }
}
