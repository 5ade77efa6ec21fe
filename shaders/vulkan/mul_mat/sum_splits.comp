// Adds up the results of a product that was split along K, and its addend.
#version 460
#extension GL_GOOGLE_include_directive : require

#define PUSHED_PARAMS uint64_t partials, addend, sums; uint len, splits, m, addend_pitch;
#include "common.glsl"

const uint EACH = 4;

void main() {
    [[unroll]] for (uint i = 0; i < EACH; i++) {
        uint index = (group_id() * EACH + i) * THREADS + gl_LocalInvocationIndex;
        if (index >= p.len) continue;
        uint64_t addend = p.addend + 4 * (uint64_t(index / p.m) * p.addend_pitch + index % p.m);
        float sum = p.addend == 0 ? 0 : F32s(addend).at[0];
        for (uint split = 0; split < p.splits; split++) {
            sum += F32s(p.partials + 4 * (uint64_t(split) * p.len + index)).at[0];
        }
        F32s(p.sums + 4 * uint64_t(index)).at[0] = sum;
    }
}
