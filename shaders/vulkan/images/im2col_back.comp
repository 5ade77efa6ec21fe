// The transpose of im2col. A thread takes one pixel, and sums its places in the windows over it.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "images.glsl"

void main() {
    uvec4 at;
    if (!thread_point(at)) return;
    uvec2 kernel = uvec2(p.kernel), stride = uvec2(p.stride), dilation = uvec2(p.dilation);
    uvec2 padded = at.xy + uvec2(p.padding), reach = (kernel - 1) * dilation;
    uvec2 first = (max(padded, reach) - reach + stride - 1) / stride;
    uvec2 end = min(padded / stride + 1, p.x_extents.yz);
    float sum = 0;
    for (uint down = first.y; down < end.y; down++) {
        for (uint across = first.x; across < end.x; across++) {
            uvec2 offset = padded - uvec2(across, down) * stride;
            uvec2 tap = dilation == uvec2(1) ? offset : offset / dilation;
            uint place = (at.z * kernel.y + tap.y) * kernel.x + tap.x;
            if (tap * dilation == offset) sum += load_x(uvec4(place, across, down, at.w));
        }
    }
    store_y(F32, at, sum);
}
