// A product of a bf16 matrix with many rows of f32 on Hopper, which reads both where they lie. Either
// may run along K, or ACROSS it.
//
//                       TILE_M rows of w, which the tensor cores read from shared memory
//                      ┌────────────┐
//     warps 0 to 3     │ sums       │   128 rows of x, which each warp rounds into its registers
//     warps 4 to 7     │            │
//                      └────────────┘
//
// One thread of a third warpgroup fills a ring of STAGES steps of 64, with boxes whose rows are 128
// swizzled bytes. A block takes every gridDim.x-th tile, so the ring fills while it stores the last.
// blockIdx.y is a split of K, whose sums are stored apart.
//
// With two PARTS, x is the sum of two bf16 values, and keeps 16 bits.
#include "common.cuh"
#include "hopper.cuh"

constexpr u32 TILE_N = 128, X_BYTES = 4 * 64 * TILE_N, STAGE_BYTES = X_BYTES + 2 * 64 * TILE_M;

struct Work {
    u32 first_step, steps, tiles;
    char* stages;
};

// The first rows of w and of x in a tile. Neighbours share those of the longer side.
DEVICE uint2 corner_of(const Params& p, u32 tile) {
    if (p.m_tiles <= p.n_tiles) return {tile % p.m_tiles * TILE_M, tile / p.m_tiles * TILE_N};
    return {tile / p.n_tiles * TILE_M, tile % p.n_tiles * TILE_N};
}

DEVICE void fetch(const Params& p, const Work& work, Ring<STAGES> ring) {
    for (u32 tile = blockIdx.x; tile < work.tiles; tile += gridDim.x) {
        const uint2 corner = corner_of(p, tile);
        for (u32 step = 0; step < work.steps; step++, ring.advance()) {
            const u32 k = 64 * (work.first_step + step);
            char* stage = work.stages + ring.stage * STAGE_BYTES;
            u64* filled = ring.refill(STAGE_BYTES);
            UNROLL for (u32 i = 0; i < (X_ACROSS ? 4 : 2); i++) {
                if (X_ACROSS) copy_box(stage + 8192 * i, p.x, corner.y + 32 * i, k, filled);
                else copy_box(stage + 16384 * i, p.x, k + 32 * i, corner.y, filled);
            }
            UNROLL for (u32 i = 0; i < (W_ACROSS ? TILE_M / 64 : 1); i++) {
                if (W_ACROSS) copy_box(stage + X_BYTES + 8192 * i, p.w, corner.x + 64 * i, k, filled);
                else copy_box(stage + X_BYTES, p.w, k, corner.x, filled);
            }
        }
    }
}

// The row of x that is the lane's first or second row of an operand, such that loads meet no bank twice.
DEVICE u32 own_row(u32 second) {
    const u32 g = threadIdx.x % 32 / 4;
    return threadIdx.x / 32 * 16 + (X_ACROSS ? 2 * g + second : g % 4 * 2 + g / 4 + 8 * second);
}

// Two neighbouring values, from `column` on, in a box.
DEVICE float2 pair_at(const char* box, u32 row, u32 column) {
    return *(const float2*)(box + 128 * row + (4 * column ^ row % 8 * 16));
}

// Operand `j` of a step.
DEVICE void read_operand(const char* stage, u32 j, u32 (&parts)[PARTS][4]) {
    UNROLL for (u32 i = 0; i < 4; i += 2) {
        const u32 k = 16 * j + 4 * i + threadIdx.x % 4 * 2;
        float2 pairs[2];
        UNROLL for (u32 which = 0; which < 2; which++) {
            pairs[which] = X_ACROSS ? pair_at(stage + own_row(0) / 32 * 8192, k + which, own_row(0) % 32)
                                    : pair_at(stage + j / 2 * 16384, own_row(which), k % 32);
        }
        UNROLL for (u32 row = 0; row < 2; row++) {
            float2 pair = !X_ACROSS ? pairs[row] : row ? float2{pairs[0].y, pairs[1].y} : float2{pairs[0].x, pairs[1].x};
            if (PARTS == 2) {
                const u32 upper = __byte_perm(__float_as_uint(pair.x), __float_as_uint(pair.y), 0x7632);
                parts[PARTS - 1][i + row] = upper;
                pair = {pair.x - from_bf16(upper), pair.y - from_bf16(upper >> 16)};
            }
            parts[0][i + row] = to_bf16_pair(pair.x, pair.y);
        }
    }
}

DEVICE void multiply(const Work& work, Ring<STAGES>& ring, float (&sums)[TILE_M / 2]) {
    // Half a step is rounded while the half before it is being multiplied.
    // With a path around the loop, the compiler would await every product.
    u32 step = 0;
    do {
        const char* stage = work.stages + ring.stage * STAGE_BYTES;
        const u32 w = shared_address(stage) + X_BYTES;
        ring.await();
        UNROLL for (u32 half = 0; half < 2; half++) {
            u32 a[2][PARTS][4];
            UNROLL for (u32 i = 0; i < 2; i++) read_operand(stage, 2 * half + i, a[i]);
            UNROLL for (u32 i = 0; i < 8 * PARTS; i++) pin(a[i / 4 % 2][i / 8][i % 4]);
            begin_products();
            UNROLL for (u32 i = 0; i < 2 * PARTS; i++) {
                const u32 b = w + (2 * half + i / PARTS) * (W_ACROSS ? 2048 : 32), *operand = a[i / PARTS][i % PARTS];
                UNROLL for (u32 m = 0; m + 128 <= TILE_M; m += 128) wgmma<128, true, W_ACROSS>(sums + m / 2, operand, b + 128 * m);
                if constexpr (TILE_M % 128) wgmma<64, true, W_ACROSS>(sums + TILE_M / 2 - 32, operand, b + 128 * (TILE_M - 64));
            }
            commit_products();
            await_products<1>();
            if (half == 0 && step > 0) ring.release_previous();
        }
        ring.advance();
    } while (++step < work.steps);
    await_products<0>();
    ring.release_previous();
    UNROLL for (u32 i = 0; i < TILE_M / 2; i++) pin(sums[i]);
}

DEVICE void run(const Params& p) {
    Work work = {blockIdx.y * p.split_steps, 0, p.m_tiles * p.n_tiles, aligned_shared()};
    work.steps = min(p.split_steps, (p.k + 63) / 64 - work.first_step);
    Ring<STAGES> ring = {(u64*)(work.stages + STAGES * STAGE_BYTES)};
    if (threadIdx.x == 0) ring.init(), prefetch_map(p.x), prefetch_map(p.w);
    __syncthreads();
    await_inputs(p);
    if (warp_number() >= MULTIPLYING_WARPS) {
        give_registers();
        if (threadIdx.x == 32 * MULTIPLYING_WARPS) fetch(p, work, ring);
        return;
    }
    take_registers();
    for (u32 tile = blockIdx.x; tile < work.tiles; tile += gridDim.x) {
        const uint2 corner = corner_of(p, tile);
        const u32 first_m = corner.x + threadIdx.x % 4 * 2;
        float sums[TILE_M / 2] = {};
        if (p.addend.present()) {
            UNROLL for (u32 i = 0; i < TILE_M / 4; i++) {
                const char* row = p.addend.at(min(corner.y + own_row(i % 2), p.n - 1));
                const float2 pair = *(const float2*)((const float*)row + min(first_m + i / 2 * 8, p.m - 2));
                sums[2 * i] = pair.x, sums[2 * i + 1] = pair.y;
            }
        }
        UNROLL for (u32 i = 0; i < TILE_M / 2; i++) pin(sums[i]);
        multiply(work, ring, sums);
        UNROLL for (u32 row = 0; row < 2; row++) {
            const u32 n = corner.y + own_row(row);
            float2* out = (float2*)((float*)p.out + ((u64)blockIdx.y * p.n + n) * p.m + first_m);
            UNROLL for (u32 i = 0; i < TILE_M / 8; i++) {
                if (n < p.n && first_m + 8 * i < p.m) out[4 * i] = {sums[4 * i + 2 * row], sums[4 * i + 2 * row + 1]};
            }
        }
    }
}
