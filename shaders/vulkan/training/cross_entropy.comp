// Each row's share of the loss, or of its gradient. `other` is what labels.comp wrote.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "soft_max.glsl"

layout(constant_id = 5) const bool GIVES_GRADIENT = false;

void main() {
    float peak, total;
    if (!find_part() || !measure(peak, total)) return;
    uvec2 target = U32x2s(other_row.start).at[0];
    uint label = target.x;
    float share = uintBitsToFloat(target.y);
    if (GIVES_GRADIENT) {
        FOR_QUADS(i) {
            vec4 wanted = vec4(equal(i + uvec4(0, 1, 2, 3), uvec4(label)));
            vec4 quad = label < p.len ? share * (weights(i, peak) / total - wanted) : vec4(0);
            store_quad(F32, ALIGNED, y_row, i, end, quad);
        }
    } else if (part == 0 && member_id() == 0) {
        float loss = 0;
        if (label < p.len) loss = share * (log_of(total) + (peak - load_float(X, address_in(x_row, label))));
        F32s(y_row.start).at[0] = loss;
    }
}
