// Two words for each row of the cross-entropy: its label, all ones if it is left out; and its share,
// which is the loss's gradient over the number of rows that count. One workgroup does all.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "quads.glsl"
#include "team.glsl"

layout(constant_id = 1) const uint LABELS = I32;

const int64_t IGNORED = -100;

PARAMS {
    uint64_t labels, stride, grad, targets;
    uint rows, classes;
} p;

int64_t label_of(uint row) { return load_int(LABELS, p.labels + row * p.stride); }

void main() {
    uint counted = 0;
    for (uint row = thread_id(); row < p.rows; row += THREADS) counted += uint(label_of(row) != IGNORED);
    float share = float_or(p.grad, 1) / max(team_sum(float(counted)), 1.0);
    for (uint row = thread_id(); row < p.rows; row += THREADS) {
        int64_t label = label_of(row);
        bool counts = uint64_t(label) < p.classes;
        if (!counts && label != IGNORED) report_bad_index();
        U32x2s(p.targets + 8ul * row).at[0] = uvec2(counts ? uint(label) : ~0u, floatBitsToUint(share));
    }
}
