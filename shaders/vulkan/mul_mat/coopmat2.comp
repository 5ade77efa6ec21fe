// The tiled product on VK_NV_cooperative_matrix2: staged x times f16 w, into f32. The workgroup's
// tile is one matrix, and the driver pipelines the loads. coopmat2_staged.comp takes other weights.
#version 460
#extension GL_GOOGLE_include_directive : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_NV_cooperative_matrix2 : require
#include "mul_mat/halves.glsl"
#include "mul_mat/tile.glsl"

layout(constant_id = 4) const uint STEP = 64;
// Loads are faster unclamped, which needs whole tiles, and splits of whole UNROLL * STEP.
layout(constant_id = 5) const uint CLAMP = gl_CooperativeMatrixClampModeConstantNV;
layout(constant_id = 6) const uint UNROLL = 1;

POINTER(AlignedF16s, float16_t, 16);
POINTER(AlignedF32s, float, 16);

#define Inputs coopmat<float16_t, gl_ScopeWorkgroup, TILE_N, STEP, gl_MatrixUseA>
#define Weights coopmat<float16_t, gl_ScopeWorkgroup, STEP, TILE_M, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeWorkgroup, TILE_N, TILE_M, gl_MatrixUseAccumulator>

shared float scales[TILE_N];

float scaled(const in uint row, const in uint column, const in float sum) { return sum * scales[row]; }

// The masks change nothing, but tell the compiler that rows are aligned.
tensorLayoutNV<2, CLAMP> matrix_layout(uint rows, uint columns, uint pitch) {
    tensorLayoutNV<2, CLAMP> matrix = createTensorLayoutNV(2, CLAMP);
    return setTensorLayoutStrideNV(setTensorLayoutDimensionNV(matrix, rows, columns & ~7), pitch & ~7, 1);
}

void main() {
    find_tile();
    uint64_t x = tile.x + x_offset(tile.first_n), w = w_row(0).start;
    uint columns = min(TILE_M, p.m - tile.first_m);
    for (uint row = gl_LocalInvocationIndex; row < tile.rows; row += THREADS) {
        scales[row] = F32s(x + row * p.x_pitch + scale_offset(p.k)).at[0];
    }
    barrier();

    tensorLayoutNV<2, CLAMP> x_layout = matrix_layout(tile.rows, p.k, p.x_pitch / 2);
    tensorLayoutNV<2, CLAMP> w_layout = matrix_layout(columns, p.k, p.w_pitch / 2);
    tensorViewNV<2, false, 1, 0> transposed = createTensorViewNV(2, false, 1, 0);
    Sums sums = Sums(0);
    uint k = tile.first_k & ~(STEP - 1), rounds = ceil_div(tile.end_k - k, UNROLL * STEP);
    [[dont_unroll]] for (uint round = 0; round < rounds; round++) {
        [[unroll]] for (uint i = 0; i < UNROLL; i++) {
            Inputs inputs;
            Weights weights;
            coopMatLoadTensorNV(inputs, AlignedF16s(x).at, 0, sliceTensorLayoutNV(x_layout, 0, TILE_N, k, STEP));
            coopMatLoadTensorNV(weights, AlignedF16s(w).at, 0, sliceTensorLayoutNV(w_layout, 0, TILE_M, k, STEP), transposed);
            sums = coopMatMulAdd(inputs, weights, sums);
            k += STEP;
        }
    }

    coopMatPerElementNV(sums, sums, scaled);
    tensorLayoutNV<2, CLAMP> result = sliceTensorLayoutNV(matrix_layout(tile.rows, columns, p.m), 0, TILE_N, 0, TILE_M);
    uint64_t corner = 4 * (uint64_t(tile.first_n) * p.m + tile.first_m);
    if (has_addend()) {
        Sums addend;
        coopMatLoadTensorNV(addend, AlignedF32s(tile.addend + corner).at, 0, result);
        sums += addend;
    }
    coopMatStoreTensorNV(sums, AlignedF32s(tile.out_rows + corner).at, 0, result);
}
