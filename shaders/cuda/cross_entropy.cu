// Each row's share of the cross-entropy, or the gradient of its logits, or both. The logits
// have dtype X. A block takes a row. One pass finds both its top and the sum of its exponentials.
#include "common.cuh"

// With VECTORS, rows are whole and aligned runs of eight. Otherwise a thread's values are a block apart.
DEVICE u32 column_of(u32 round, u32 i) {
    return VECTORS ? 8 * (round * blockDim.x + threadIdx.x) + i : (8 * round + i) * blockDim.x + threadIdx.x;
}

DEVICE void read(const Params& p, u32 round, float (&values)[8]) {
    const char* row = p.logits.at(blockIdx.x);
    if (VECTORS && column_of(round, 0) < p.classes) return load_eight(X, row + (u64)column_of(round, 0) * float_bytes(X), values);
    UNROLL for (u32 i = 0; i < 8; i++) {
        values[i] = !VECTORS && column_of(round, i) < p.classes ? load(X, row + column_of(round, i) * p.logits.strides[1]) : -INF;
    }
}

// e^(x − top), and 0 where both are −∞.
DEVICE float relative(float x, float top) { return expf(x - (top == -INF ? 0 : top)); }

DEVICE void run(const Params& p) {
    await_inputs(p);
    // What labels.cu wrote.
    const uint2 target = ((const uint2*)(GIVES_GRADIENT ? p.grad_targets : p.loss_targets))[blockIdx.x];
    const u32 label = target.x, rounds = (p.classes + 8 * blockDim.x - 1) / (8 * blockDim.x);
    const bool counts = label < p.classes;
    float own_top = -INF, total = 0, values[2][8];
    for (u32 round = 0; counts && round < rounds; round += 2) {
        UNROLL for (int i = 0; i < 2; i++) read(p, round + i, values[i]);
        float top = own_top, sum = 0;
        UNROLL for (int i = 0; i < 16; i++) top = fmaxf(top, values[i / 8][i % 8]);
        UNROLL for (int i = 0; i < 16; i++) sum += relative(values[i / 8][i % 8], top);
        total = total * relative(own_top, top) + sum, own_top = top;
    }
    const float top = across_block(own_top, -INF, Greatest()), share = __uint_as_float(target.y);
    total = across_block(total * relative(own_top, top), 0.0f, Sum());
    if (GIVES_LOSS && threadIdx.x == 0) {
        const float weight = ((const float2*)p.loss_targets)[blockIdx.x].y;
        ((float*)p.losses)[blockIdx.x] = counts ? weight * (logf(total) + (top - p.logits.get(blockIdx.x, label))) : 0;
    }
    if (!GIVES_GRADIENT) return;
    // Backwards, since the row's end is the likeliest to be in the cache still.
    float* out = (float*)p.out + (u64)blockIdx.x * p.classes;
    const float per_total = 1 / total;
    for (u32 round = (rounds + 1) / 2 * 2; round > 0;) {
        round -= 2;
        UNROLL for (int i = 0; i < 2; i++) read(p, round + i, values[i]);
        UNROLL for (int i = 0; i < 2; i++) {
            UNROLL for (u32 j = 0; j < 8; j++) {
                const u32 column = column_of(round + i, j);
                values[i][j] = counts ? share * (expf(values[i][j] - top) * per_total - (column == label)) : 0;
                if (!VECTORS && column < p.classes) out[column] = values[i][j];
            }
            if (VECTORS && column_of(round + i, 0) < p.classes) store_eight(F32, (char*)(out + column_of(round + i, 0)), values[i]);
        }
    }
}
