// out_prod of floats with few results for each row of its first input, such as the weighted sum of
// a token's experts. A thread computes one result, straight from memory.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "mul_mat/tile.glsl"

layout(constant_id = 4) const uint X_TYPE = F32;

const uint AT_ONCE = 8;

void main() {
    find_tile();
    uint m = tile.first_m + gl_LocalInvocationIndex;
    if (m >= p.m) return;
    uint64_t w = tile.w + uint64_t(m) * p.w_step, x = tile.x + uint64_t(tile.first_n) * p.x_step;
    float sum = 0;
    for (uint first = tile.first_k; first < tile.end_k; first += AT_ONCE) {
        vec2 terms[AT_ONCE];
        [[unroll]] for (uint i = 0; i < AT_ONCE; i++) {
            uint64_t k = min(first + i, tile.end_k - 1);
            terms[i] = vec2(load_float(W_TYPE, w + k * p.w_pitch), load_float(X_TYPE, x + k * p.x_pitch));
        }
        [[unroll]] for (uint i = 0; i < AT_ONCE; i++) {
            if (first + i < tile.end_k) sum = fma(terms[i].x, terms[i].y, sum);
        }
    }
    store_result(tile.first_n, m, sum);
}
