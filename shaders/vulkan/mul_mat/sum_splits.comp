// Adds up the results of a product that was split along K, and its addend.
#version 460
#extension GL_GOOGLE_include_directive : require

#define PUSHED_PARAMS uint64_t partials, addend, sums; uint len, splits, m, addend_pitch;
#include "common.glsl"

// A thread has EACH results, and asks for this many splits of them all before it waits.
const uint EACH = 4, AT_ONCE = 4;

uint index_of(uint i) { return (group_id() * EACH + i) * THREADS + gl_LocalInvocationIndex; }

void main() {
    uvec4 indices = min(uvec4(index_of(0), index_of(1), index_of(2), index_of(3)), p.len - 1);
    vec4 sums = vec4(0);
    if (p.addend != 0) {
        [[unroll]] for (uint i = 0; i < EACH; i++) {
            sums[i] = F32s(p.addend + 4 * (uint64_t(indices[i] / p.m) * p.addend_pitch + indices[i] % p.m)).at[0];
        }
    }
    for (uint first = 0; first < p.splits; first += AT_ONCE) {
        mat4 terms = mat4(0);
        [[unroll]] for (uint j = 0; j < AT_ONCE; j++) {
            uint64_t split = p.partials + 4 * uint64_t(first + j) * p.len;
            [[unroll]] for (uint i = 0; i < EACH; i++) {
                if (first + j < p.splits) terms[j][i] = F32s(split + 4 * uint64_t(indices[i])).at[0];
            }
        }
        [[unroll]] for (uint j = 0; j < AT_ONCE; j++) sums += terms[j];
    }
    [[unroll]] for (uint i = 0; i < EACH; i++) {
        if (index_of(i) < p.len) F32s(p.sums + 4 * uint64_t(indices[i])).at[0] = sums[i];
    }
}
