// A walk: one step for each point of a box of four axes, x the fastest, through tensors of any
// strides. backends/vulkan/src/kernels/walk.rs merges axes, and cuts larger problems into boxes.
//
// In a walk over rows, x counts the parts of a row, and a view's x stride is that of its values.
// Include this file first: PUSHED_PARAMS may name its types.
#ifndef WALK_GLSL
#define WALK_GLSL

// Strides are in bytes.
struct View { uvec2 address; uvec4 strides; };

// A tiled walk takes x and y in tiles, because some view is dense along each.
struct Walk { uvec4 extents; uint tiled; };

#include "common.glsl"

// The point of a step, and whether there is one.
bool point_of(Walk walk, uint step, out uvec4 at) {
    // A tile is 16 by 16, and 32 neighbouring steps cover 8 by 4 of it.
    bool tiled = walk.tiled != 0;
    uvec2 within = uvec2(step & 7 | step >> 4 & 8, step >> 3 & 15);
    uvec3 extents = uvec3(tiled ? walk.extents.xy + 15 >> 4 : walk.extents.xy, walk.extents.z);
    at = uvec4(tiled ? step >> 8 : step, 0, 0, 0);
    [[unroll]] for (uint axis = 0; axis < 3; axis++) {
        [[dont_flatten]] if (at[axis] >= extents[axis]) {
            at[axis + 1] = at[axis] / extents[axis];
            at[axis] -= at[axis + 1] * extents[axis];
        }
    }
    if (tiled) at.xy = at.xy * 16 + within;
    return all(lessThan(at, walk.extents));
}

// The point of this thread, in a walk with a thread for each step.
bool thread_point(Walk walk, out uvec4 at) {
    return point_of(walk, group_id() * THREADS + gl_LocalInvocationIndex, at);
}

struct Row { uint64_t start; uint stride; };

Row row_of(View view, uvec4 at) {
    uint64_t start = pack64(view.address);
    [[unroll]] for (uint axis = 1; axis < 4; axis++) {
        start += uint64_t(at[axis]) * view.strides[axis];
    }
    return Row(start, view.strides.x);
}

uint64_t address_in(Row row, uint index) { return row.start + uint64_t(index) * row.stride; }

uint64_t address_of(View view, uvec4 at) { return address_in(row_of(view, at), at.x); }

#endif
