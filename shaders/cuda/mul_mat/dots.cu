// A product in f32 of plain weights of dtype W, with any strides, and a few rows of x. A block takes
// one row of w and up to ROWS rows of x. With experts, a batch is one choice of one token.
#include "mul_mat/batches.cuh"

DEVICE void run(const Params& p) {
    u64 batch = blockIdx.x;
    const u32 m = peel(batch, p.m), first = peel(batch, (p.n + ROWS - 1) / ROWS) * ROWS;
    const char *w = p.w.at(m), *x = p.x.at(first);
    if (W == F32 && !p.experts.present() && 32 * threadIdx.x < p.k) {
        prefetch(w + 32 * threadIdx.x * p.w.strides[1]);
        if (p.gain.present()) prefetch(p.gain.at(32 * threadIdx.x));
    }
    await_inputs(p);
    find_batch(p, batch, w, x);
    u64 expert = 0;
    if (p.experts.present()) {
        u64 token = batch, choice = peel(token, p.batch_axes[0].extent);
        expert = p.experts.integer(token, choice);
        if (expert >= p.expert_count) return report_bad_index(p);
        w += expert * p.expert_stride;
    }
    auto input = [&](u32 row, u32 k) {
        u64 offset = min(row, p.n - 1 - first) * p.x.strides[0] + k * p.x.strides[1];
        return load(X_IS_F32 ? F32 : p.x.dtype, x + offset);
    };
    auto gain = [&](u32 k) { return NORMALISES ? p.gain.get(k) : 1; };

    constexpr int BATCH = is_float(W) ? 8 / ROWS : 1;
    float sums[ROWS] = {}, squares[ROWS] = {};
    for (u32 start = threadIdx.x; start < p.k; start += BATCH * blockDim.x) {
        float weights[BATCH], values[BATCH][ROWS];
        UNROLL for (int i = 0; i < BATCH; i++) {
            u32 k = min(start + i * blockDim.x, p.k - 1);
            weights[i] = value_in_row(W, w, p.w.strides[1], k) * gain(k);
            UNROLL for (int row = 0; row < ROWS; row++) values[i][row] = input(row, k);
        }
        UNROLL for (int i = 0; i < BATCH * ROWS; i++) {
            float value = values[i / ROWS][i % ROWS];
            if (start + i / ROWS * blockDim.x >= p.k) break;
            sums[i % ROWS] += weights[i / ROWS] * value;
            squares[i % ROWS] += value * value;
        }
    }
    UNROLL for (int row = 0; row < ROWS; row++) {
        if (first + row >= p.n) break;
        u64 result_row = batch * p.n + first + row;
        float y = across_block(sums[row], 0.0f, Sum());
        if (NORMALISES) {
            float norm = rsqrtf(across_block(squares[row], 0.0f, Sum()) / p.k + p.eps);
            y *= norm;
            // Where other nodes need the normalised row, each block writes a part of it.
            for (u64 k = (u64)m * blockDim.x + threadIdx.x; p.normalised && k < p.k; k += (u64)p.m * blockDim.x) {
                ((float*)p.normalised)[result_row * p.k + k] = input(row, k) * norm * gain(k);
            }
        }
        if (threadIdx.x != 0) continue;
        if (p.addend.present()) y += *(const float*)p.addend.at(result_row, expert, m);
        ((float*)p.out)[result_row * p.m + m] = y;
    }
}
