// Copies bytes, or with FILLS repeats a pattern. A thread takes BYTES of them.
#version 460
#extension GL_GOOGLE_include_directive : require
#define PUSHED_PARAMS View source, target; Walk walk; uvec2 pattern;
#include "walk.glsl"

layout(constant_id = 0) const uint BYTES = 4;
layout(constant_id = 1) const bool FILLS = false;

void main() {
    uvec4 at;
    if (!thread_point(p.walk, at)) return;
    uint64_t from = address_of(p.source, at), to = address_of(p.target, at);
    if (BYTES == 16) U32x4s(to).at[0] = FILLS ? p.pattern.xyxy : U32x4s(from).at[0];
    if (BYTES == 8) U32x2s(to).at[0] = FILLS ? p.pattern : U32x2s(from).at[0];
    if (BYTES == 4) U32s(to).at[0] = FILLS ? p.pattern.x : U32s(from).at[0];
    if (BYTES == 2) U16s(to).at[0] = FILLS ? uint16_t(p.pattern.x) : U16s(from).at[0];
    if (BYTES == 1) U8s(to).at[0] = U8s(from).at[0];
}
