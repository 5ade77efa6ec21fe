// Writes what stage_input.cu does, from an x that lies as [K][N]. A thread turns 8×4 values around in
// its registers; a warp takes 64 along K and 16 along N, and a block 128 along N.
//
// For f16, column_scales.cu has written the scales. bf16 has f32's range, and its scales are 1.
#include "math.cuh"

// With VECTORS, x is f32, in whole and aligned runs along N.
DEVICE void read(const Params& p, u32 first_k, u32 first_n, float (&values)[4][8]) {
    UNROLL for (int k = 0; k < 8; k++) {
        float4 four = {0, 0, 0, 0};
        if (first_k + k < p.k && first_n < p.n) {
            auto value = [&](u32 n) { return first_n + n < p.n ? p.x.get(first_k + k, first_n + n) : 0; };
            four = VECTORS ? *(const float4*)(p.x.at(first_k + k) + 4ull * first_n)
                           : float4{value(0), value(1), value(2), value(3)};
        }
        values[0][k] = four.x, values[1][k] = four.y, values[2][k] = four.z, values[3][k] = four.w;
    }
}

DEVICE void run(const Params& p) {
    await_inputs(p);
    u64 step = blockIdx.x;
    const u32 own = threadIdx.x % 8, first_n = 128 * peel(step, (p.n + 127) / 128) + threadIdx.x / 8 * 4;
    float values[4][8];
    read(p, 64 * step + 8 * own, first_n, values);
    float scales[4];
    UNROLL for (u32 i = 0; i < 4; i++) scales[i] = AS_BF16 ? 1 : inverse_scale(((float*)p.scales)[min(first_n + i, p.n - 1)]);
    UNROLL for (u32 i = 0; i < 4; i++) {
        const u32 n = first_n + i;
        if (n >= p.n) return;
        if (AS_BF16 && step == 0 && own == 0) ((float*)p.scales)[n] = 1;
        UNROLL for (int k = 0; k < 8; k++) values[i][k] *= scales[i];
        store_eight(AS_BF16 ? BF16 : F16, p.out + (step * p.rows + n) * 128 + (own ^ n % 8) * 16, values[i]);
    }
}
