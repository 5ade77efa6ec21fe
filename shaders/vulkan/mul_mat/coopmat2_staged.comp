// steps.glsl on VK_NV_cooperative_matrix2: the workgroup's tile is one matrix.
#version 460
#extension GL_GOOGLE_include_directive : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_NV_cooperative_matrix2 : require
#include "mul_mat/steps.glsl"

#define Inputs coopmat<float16_t, gl_ScopeWorkgroup, TILE_N, STEP, gl_MatrixUseA>
#define Weights coopmat<float16_t, gl_ScopeWorkgroup, STEP, TILE_M, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeWorkgroup, TILE_N, TILE_M, gl_MatrixUseAccumulator>

Sums sums;

void clear_sums() { sums = Sums(0); }

void multiply(uint first_run) {
    Inputs x;
    Weights w;
    coopMatLoad(x, staged, TILE_M * PITCH + first_run, PITCH, gl_CooperativeMatrixLayoutRowMajor);
    if (ACROSS) coopMatLoad(w, staged, 0, ACROSS_PITCH, gl_CooperativeMatrixLayoutRowMajor);
    else coopMatLoad(w, staged, first_run, PITCH, gl_CooperativeMatrixLayoutColumnMajor);
    sums = coopMatMulAdd(x, w, sums);
}

float store_sum(const in uint row, const in uint column, const in float sum) {
    if (row < tile.rows) store_result(results[row], tile.first_m + sums_column(column), sum * scales[row] * w_scale(column));
    return sum;
}

void store_sums() { coopMatPerElementNV(sums, sums, store_sum); }
