// flash_attn on VK_NV_cooperative_matrix2. The block's queries, scores and results are each one
// matrix of the workgroup, and the softmax stays in registers.
#version 460
#extension GL_GOOGLE_include_directive : require
#extension GL_NV_cooperative_matrix2 : require
#include "flash_attn/block.glsl"

POINTER(AlignedF16s, float16_t, 16);

#define Sums(columns) coopmat<float, gl_ScopeWorkgroup, ROWS, columns, gl_MatrixUseAccumulator>
#define Left(columns) coopmat<float16_t, gl_ScopeWorkgroup, ROWS, columns, gl_MatrixUseA>
#define Right(rows, columns) coopmat<float16_t, gl_ScopeWorkgroup, rows, columns, gl_MatrixUseB>
#define Clamped tensorLayoutNV<2, gl_CooperativeMatrixClampModeConstantNV>
#define ELEMENT const in uint row, const in uint column, const in float value

shared vec2 softmaxes[ROWS];  // (top, weight), and then the factor for the results
shared uint64_t q_rows[ROWS];

float load_query(ELEMENT) {
    float q = column < p.qk_len ? load_float(BARE ? F32 : p.q.form & 63, q_rows[row] + uint64_t(column) * p.q.step) : 0;
    if (abs(q) > LARGEST_F16) is_suspect = true;
    return q;
}

float cap(ELEMENT) { return capped(value); }
float add_bias(ELEMENT, const in uint first, const in uint marks) { return value + key_bias(queries[row], first + column, marks); }
float exponential(ELEMENT) { return exp(value); }
float higher(ELEMENT, const in float other) { return max(value, other); }
float highest(const in float a, const in float b) { return max(a, b); }
float sum(const in float a, const in float b) { return a + b; }

float note_softmax(ELEMENT, const in float weight) {
    if (column == 0) softmaxes[row] = vec2(value, weight);
    return value;
}

float store_result(ELEMENT) {
    float result = value * softmaxes[row].x;
    if (!is_finite(result)) is_suspect = true;
    uint64_t index = result_row(queries[row]) * p.v_len + column;
    if (queries[row].exists && column < p.v_len) F32s(p.results + 4 * index).at[0] = result;
    return value;
}

// Keys that no query sees are zeros, whatever the cache holds there. Rows are whole, aligned runs of
// eight, as the masks tell the compiler.
Clamped cache_layout(uint first, uint len, uint padded_len, uint pitch) {
    Clamped cache = createTensorLayoutNV(2, gl_CooperativeMatrixClampModeConstantNV);
    cache = setTensorLayoutStrideNV(setTensorLayoutDimensionNV(cache, any_end, len + 7 & ~7), pitch / 2 & ~7, 1);
    return sliceTensorLayoutNV(cache, first, KEYS, 0, padded_len);
}

void main() {
    start_block();
    for (uint row = gl_LocalInvocationIndex; row < ROWS; row += THREADS) q_rows[row] = q_row(queries[row]).start;
    barrier();
    Sums(QK_LEN) wide_q = Sums(QK_LEN)(0);
    coopMatPerElementNV(wide_q, wide_q, load_query);
    Left(QK_LEN) q = Left(QK_LEN)(wide_q);

    // Each row of `tops` is one number. `weights` is summed along its rows only at the end.
    Sums(KEYS) tops = Sums(KEYS)(LOWEST), weights = Sums(KEYS)(0);
    Sums(V_LEN) results = Sums(V_LEN)(0);
    AlignedF16s keys = AlignedF16s(k_row(key_head, 0).start), values = AlignedF16s(v_row(key_head, 0).start);
    uint end = any_end;
    [[dont_unroll]] for (uint first = next_shown(any_first); first < end; first = next_shown(first + KEYS)) {
        Right(QK_LEN, KEYS) k;
        coopMatLoadTensorNV(k, keys.at, 0, cache_layout(first, p.qk_len, QK_LEN, p.k.row_pitch), createTensorViewNV(2, false, 1, 0));
        Sums(KEYS) scores = coopMatMulAdd(q, k, Sums(KEYS)(0)) * p.scale;
        if (caps_scores()) coopMatPerElementNV(scores, scores, cap);
        uint marks = marks_from(first);
        if (!all_see(first, marks)) coopMatPerElementNV(scores, scores, add_bias, first, marks);

        Sums(KEYS) new_tops, shrink;
        coopMatReduceNV(new_tops, scores, gl_CooperativeMatrixReduceRowNV, highest);
        coopMatPerElementNV(new_tops, new_tops, higher, tops);
        coopMatPerElementNV(shrink, tops - new_tops, exponential);
        coopMatPerElementNV(scores, scores - new_tops, exponential);
        tops = new_tops;
        weights = weights * shrink + scores;

        Right(KEYS, V_LEN) v;
        coopMatLoadTensorNV(v, values.at, 0, cache_layout(first, p.v_len, V_LEN, p.v.row_pitch));
        Sums(V_LEN) wide_shrink;
        coopMatReduceNV(wide_shrink, shrink, gl_CooperativeMatrixReduceRowNV, highest);
        results = coopMatMulAdd(Left(KEYS)(scores), v, results * wide_shrink);
    }

    coopMatReduceNV(weights, weights, gl_CooperativeMatrixReduceRowNV, sum);
    coopMatPerElementNV(tops, tops, note_softmax, weights);
    barrier();
    for (uint row = gl_LocalInvocationIndex; row < ROWS; row += THREADS) {
        softmaxes[row].x = finish_softmax(queries[row], softmaxes[row].x, softmaxes[row].y, queries[row].exists);
    }
    barrier();
    coopMatPerElementNV(results, results, store_result);
    finish_block();
}
