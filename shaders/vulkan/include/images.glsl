// What the image shaders share. Coordinates and pairs go fastest axis first: across, then down.
#ifndef IMAGES_GLSL
#define IMAGES_GLSL

#include "dtypes.glsl"
#include "math.glsl"

layout(constant_id = 0) const uint X = F32;
layout(constant_id = 1) const bool HUGE = false;  // more threads than 32 bits count

PARAMS {
    uint64_t x, y, x_strides[4];
    uvec4 x_extents, y_extents;
    uvec4 threads;  // along each axis
    ivec2 kernel, stride, padding, dilation;
    vec2 scale;
#ifdef MORE_PARAMS
    MORE_PARAMS
#endif
} p;

// This thread's point among `threads`, and whether it has one.
bool thread_point(out uvec4 at) {
    uint64_t rest = uint64_t(group_id()) * THREADS + thread_id();
    [[unroll]] for (uint axis = 0; axis < 3; axis++) {
        uint64_t outer = HUGE ? rest / p.threads[axis] : uint64_t(uint(rest) / p.threads[axis]);
        at[axis] = uint(rest) - uint(outer) * p.threads[axis];
        rest = outer;
    }
    at.w = uint(rest);
    return rest < p.threads.w;
}

float load_x(uvec4 at) {
    uint64_t address = p.x;
    [[unroll]] for (uint axis = 0; axis < 4; axis++) address += at[axis] * p.x_strides[axis];
    return load_float(X, address);
}

void store_y(uint dtype, uvec4 at, float value) {
    uint64_t index = at.w;
    [[unroll]] for (int axis = 2; axis >= 0; axis--) index = index * p.y_extents[axis] + at[axis];
    store_float(dtype, p.y + index * element_size(dtype), value);
}

#endif
