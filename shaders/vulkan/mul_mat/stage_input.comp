// Stages the rows of x as halves.glsl describes, a workgroup for each. On the way they may get
// rms_norm and a gain, or be the GLU of two tensors.
//
// The scale needs the whole row first. A thread keeps KEPT runs of eight values in registers for
// the second pass, and computes any others again.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "mul_mat/glu.glsl"
#include "mul_mat/halves.glsl"

layout(constant_id = 0) const uint X_TYPE = F32;
layout(constant_id = 1) const uint X_ACCESS = VECTORS;
layout(constant_id = 2) const uint KEPT = 2;
layout(constant_id = 3) const bool SWAPS_MIDDLES = false;
layout(constant_id = 4) const uint GAIN_TYPE = ABSENT;
layout(constant_id = 5) const uint GLU = NO_GLU;

struct Axis { uint64_t pitch, extent; };

PARAMS {
    uint64_t x, other, staged;  // `other` is the gain, or `up` with the strides of x
    uint k, step, staged_pitch, rank, x_form;
    float eps;
    Axis axes[7];  // the innermost first
} p;

shared uint subgroup_largest[SUBGROUPS];
shared float subgroup_squares[SUBGROUPS];

mat2x4 load_values(uint64_t offset, uint index, inout float squares) {
    if (index >= p.k) return mat2x4(0);
    mat2x4 values = load_floats(Row(FORM(X_TYPE, X_ACCESS, p.x_form), p.x + offset, 0, p.k, p.step), index);
    if (GAIN_TYPE != ABSENT) {
        squares = add_dot(squares, values, values);
        return matrixCompMult(values, load_floats(dense_row(GAIN_TYPE, VECTORS, p.other, p.k), index));
    }
    if (GLU != NO_GLU) {
        mat2x4 up = load_floats(Row(X_TYPE, X_ACCESS, p.other + offset, 0, p.k, p.step), index);
        [[unroll]] for (uint i = 0; i < 8; i++) values[i / 4][i % 4] = glu(GLU, values[i / 4][i % 4], up[i / 4][i % 4]);
    }
    return values;
}

void store_values(uint64_t staged, uint index, mat2x4 values) {
    if (2 * index >= scale_offset(p.k)) return;
    U32x4s(staged).at[index / 8] = to_halves(SWAPS_MIDDLES ? mat2x4(values[0].xzyw, values[1].xzyw) : values);
}

void main() {
    uint64_t offset = 0, staged = p.staged + uint64_t(group_id()) * p.staged_pitch;
    for (uint axis = 0, row = group_id(); axis < p.rank; axis++) {
        offset += row % uint(p.axes[axis].extent) * p.axes[axis].pitch;
        row /= uint(p.axes[axis].extent);
    }
    uint first = 8 * gl_LocalInvocationIndex, stride = 8 * THREADS, largest = 0;
    float squares = 0;
    mat2x4 kept[KEPT];
    [[unroll]] for (uint i = 0; i < KEPT; i++) kept[i] = load_values(offset, first + i * stride, squares);
    [[unroll]] for (uint i = 0; i < KEPT; i++) largest = max(largest, largest_magnitude(kept[i]));
    for (uint index = first + KEPT * stride; index < p.k; index += stride) {
        largest = max(largest, largest_magnitude(load_values(offset, index, squares)));
    }

    largest = subgroupMax(largest);
    squares = subgroupAdd(squares);
    if (subgroupElect()) {
        subgroup_largest[gl_SubgroupID] = largest;
        subgroup_squares[gl_SubgroupID] = squares;
    }
    barrier();
    squares = 0;
    [[unroll]] for (uint i = 0; i < SUBGROUPS; i++) {
        largest = max(largest, subgroup_largest[i]);
        squares += subgroup_squares[i];
    }

    float scale = scale_and_factor(largest).x, factor = scale_and_factor(largest).y;
    if (GAIN_TYPE != ABSENT) scale *= inversesqrt(squares / p.k + p.eps);
    if (first == 0) F32s(staged + scale_offset(p.k)).at[0] = scale;
    [[unroll]] for (uint i = 0; i < KEPT; i++) store_values(staged, first + i * stride, kept[i] * factor);
    for (uint index = first + KEPT * stride; 2 * index < scale_offset(p.k); index += stride) {
        store_values(staged, index, load_values(offset, index, squares) * factor);
    }
}
