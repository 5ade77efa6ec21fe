// The softmax of each row of x * attr + other.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "soft_max.glsl"

void main() {
    float peak, total;
    if (!find_part() || !measure(peak, total)) return;
    float scale = soft_max_scale(total);
    FOR_QUADS(i) store_y(i, weights(i, peak) * scale);
}
