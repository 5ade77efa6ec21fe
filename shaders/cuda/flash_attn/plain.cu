// Attention in f32. A block takes one query, and 32·OWN values of its result; its warps take the keys
// in turn.
#include "flash_attn/query.cuh"

DEVICE void run(const Params& p) {
    __shared__ float partials[32][32 * OWN + 2];
    await_inputs(p);
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
    const u32 token = blockIdx.x / p.heads, head = blockIdx.x % p.heads, first = 32 * OWN * blockIdx.y;
    const uint2 keys = range_of(p, token);
    Sums<OWN> sums;
    attend(p, K_DTYPE, V_DTYPE, token, head, {keys.x + warp, keys.y}, warps, first, sums);
    UNROLL for (int i = 0; i < OWN; i++) partials[warp][2 + 32 * i + lane] = sums.values[i];
    if (lane == 0) partials[warp][0] = sums.top, partials[warp][1] = sums.total;
    __syncthreads();
    if (warp > 0) return;
    for (u32 other = 1; other < warps; other++) {
        const float* partial = partials[other];
        sums.add(partial[0], partial[1], [&](int i) { return partial[2 + 32 * i + lane]; });
    }
    sums.finish(p, token, head, first);
}
