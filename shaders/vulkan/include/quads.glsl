// Loads and stores of four floats at a time.
#ifndef QUADS_GLSL
#define QUADS_GLSL

#include "walk.glsl"
#include "dtypes.glsl"

// In place of a dtype, for an optional input that is left out.
const uint ABSENT = 0xffffffffu;

vec4 unpack_quad(uint dtype, uvec2 words) {
    return vec4(unpack_pair(dtype, words.x), unpack_pair(dtype, words.y));
}

uvec2 pack_quad(uint dtype, vec4 quad) {
    if (dtype == F16) {
        return uvec2(packFloat2x16(f16vec2(quad.xy)), packFloat2x16(f16vec2(quad.zw)));
    }
    uvec4 bits = uvec4(bf16_bits(quad.x), bf16_bits(quad.y), bf16_bits(quad.z), bf16_bits(quad.w));
    return bits.xz | bits.yw << 16;
}

// `address` is aligned to the four values.
vec4 load_dense_quad(uint dtype, uint64_t address) {
    if (dtype == F32) return F32x4s(address).at[0];
    return unpack_quad(dtype, U32x2s(address).at[0]);
}

void store_dense_quad(uint dtype, uint64_t address, vec4 quad) {
    if (dtype == F32) F32x4s(address).at[0] = quad;
    else U32x2s(address).at[0] = pack_quad(dtype, quad);
}

bvec4 quad_before(uint index, uint end) { return lessThan(index + uvec4(0, 1, 2, 3), uvec4(end)); }

// Values `index` to `index + 3` of a row, with the last value of the row repeated past its `end`.
// `index` is a multiple of 4, before the end. `aligned` promises dense, whole, aligned quads.
vec4 load_quad(uint dtype, bool aligned, Row row, uint index, uint end) {
    if (aligned) return load_dense_quad(dtype, row.start + uint64_t(index) * element_size(dtype));
    vec4 quad;
    [[unroll]] for (uint i = 0; i < 4; i++) {
        quad[i] = load_float(dtype, address_in(row, min(index + i, end - 1)));
    }
    return quad;
}

void store_quad(uint dtype, bool aligned, Row row, uint index, uint end, vec4 quad) {
    if (aligned) {
        store_dense_quad(dtype, row.start + uint64_t(index) * element_size(dtype), quad);
        return;
    }
    [[unroll]] for (uint i = 0; i < 4; i++) {
        if (index + i < end) store_float(dtype, address_in(row, index + i), quad[i]);
    }
}

float sum_of(vec4 quad) { return (quad.x + quad.y) + (quad.z + quad.w); }

#endif
