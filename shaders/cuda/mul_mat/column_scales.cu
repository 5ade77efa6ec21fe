// For each column of a matrix, the inverse of the power of two that fits it to f16. A block takes 64
// columns, of 32 rows at a time; blockIdx.y is a share of the rows, and the last block to end merges
// the shares.
#include "math.cuh"

// With VECTORS, the rows are whole and aligned runs of dtype X.
DEVICE void read(const Params& p, u32 row, u32 first, float (&values)[8]) {
    const bool is_inside = row < p.rows && first < p.columns;
    if (VECTORS && is_inside) return load_eight(X, p.x.at(row) + (u64)first * float_bytes(X), values);
    UNROLL for (u32 i = 0; i < 8; i++) values[i] = !VECTORS && is_inside && first + i < p.columns ? p.x.get(row, first + i) : 0;
}

DEVICE void run(const Params& p) {
    __shared__ float shared[32][65];
    await_inputs(p);
    const u32 own = threadIdx.x % 8 * 8, column = 64 * blockIdx.x + threadIdx.x;
    float peaks[8] = {}, values[4][8], peak = 0;
    for (u32 row = 128 * blockIdx.y + threadIdx.x / 8; row < p.rows; row += 128 * gridDim.y) {
        UNROLL for (u32 i = 0; i < 4; i++) read(p, row + 32 * i, 64 * blockIdx.x + own, values[i]);
        UNROLL for (u32 i = 0; i < 32; i++) peaks[i % 8] = fmaxf(peaks[i % 8], fabsf(values[i / 8][i % 8]));
    }
    UNROLL for (u32 i = 0; i < 8; i++) shared[threadIdx.x / 8][own + i] = peaks[i];
    __syncthreads();
    float* partials = (float*)p.partials + (u64)blockIdx.x * gridDim.y * 64 + threadIdx.x;
    if (threadIdx.x < 64) {
        UNROLL for (u32 row = 0; row < 32; row++) peak = fmaxf(peak, shared[row][threadIdx.x]);
        partials[64 * blockIdx.y] = peak;
    }
    if (!is_last_block((u32*)p.counters + blockIdx.x, gridDim.y) || threadIdx.x >= 64) return;
    _Pragma("unroll 16") for (u32 share = 0; share < gridDim.y; share++) peak = fmaxf(peak, __ldcg(partials + 64 * share));
    // There is room for an even count, since pack_floats.cu reads pairs.
    if (column < p.columns + p.columns % 2) ((float*)p.scales)[column] = inverse_scale(fitting_scale(peak));
}
