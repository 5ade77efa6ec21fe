// Converts among floats and integers. A thread takes one value, or four dense, aligned floats.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "transfer.glsl"
#include "exact.glsl"

layout(constant_id = 4) const uint WIDTH = 1;

int64_t truncated(float x) {
    const int64_t MOST = 0x7fffffffffffffffl;
    if (isnan(x)) return 0;
    if (abs(x) >= power_of_two(63)) return x < 0 ? ~MOST : MOST;
    return int64_t(x);
}

void store_int(uint64_t address, int64_t n) {
    if (TO == I64) I64s(address).at[0] = n;
    else I32s(address).at[0] = int(clamp(n, -0x80000000l, 0x7fffffffl));
}

vec4 load_quad_exactly(uint64_t address) {
    if (FROM != F16) return load_dense_quad(FROM, address);
    uvec4 bits = U32x2s(address).at[0].xxyy >> uvec4(0, 16, 0, 16);
    return vec4(f16_value(bits.x), f16_value(bits.y), f16_value(bits.z), f16_value(bits.w));
}

void main() {
    Row source, target;
    uint index;
    if (!find_rows(source, target, index)) return;
    uint64_t from = address_in(source, index), to = address_in(target, index);
    if (WIDTH == 4) store_quad_exactly(TO, to, load_quad_exactly(from));
    else if (is_float(FROM) && is_float(TO)) store_exactly(TO, to, load_exactly(FROM, from));
    else if (is_float(FROM)) store_int(to, truncated(load_exactly(FROM, from)));
    else if (is_float(TO)) store_exactly(TO, to, float(load_int(FROM, from)));
    else store_int(to, load_int(FROM, from));
}
