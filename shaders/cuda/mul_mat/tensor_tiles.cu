// A product of packed weights with many rows of x, on the tensor cores.
//
//                     TILE_N rows of x: shared by the block, in a ring of X_STAGES steps of 64
//                    ┌──────────────┐
//     warp 0, BANDS  │ sums         │   Each warp decodes its own bands straight into the registers
//     …              │              │   that the tensor cores read. With a GLU its two bands are the
//     warp 7         │              │   same rows of the gate and of `up`.
//                    └──────────────┘
//
// With WGMMA, x arrives by bulk copies, and each warp streams its weights through a ring of W_STAGES
// tiles. Without, `mma` does the same work, and weights come from global memory.
// blockIdx.y is a split of K, whose sums are stored apart.
#include "math.cuh"
#include "packed.cuh"
#if WGMMA
#include "hopper.cuh"
#endif

using F = Format<W>;
constexpr u32 WARPS = 8, STAGE_BYTES = 128 * TILE_N;

// The operands of one block, from the start of its split.
struct Work {
    const char* bands[BANDS];
    const char* x;
    u64 x_step;
    u32 x_bytes, tiles;
};

#if WGMMA
// Where a step of x lies in the ring, and how often that stage has been used before.
struct Place {
    u32 stage = 0, round = 0;

    DEVICE Place next() const { return stage + 1 == X_STAGES ? Place{0, round + 1} : Place{stage + 1, round}; }
};

DEVICE void multiply(const Work& work, char* stages, float (&sums)[BANDS][TILE_N / 2]) {
    char* ring = stages + X_STAGES * STAGE_BYTES + threadIdx.x / 32 * W_STAGES * BANDS * F::BYTES;
    u64* filled = (u64*)(stages + X_STAGES * STAGE_BYTES + WARPS * W_STAGES * BANDS * F::BYTES);
    u64* emptied = filled + X_STAGES;
    const u32 steps = work.tiles * F::STEPS;
    auto fetch_x = [&](u32 step, u32 stage) {
        copy_bulk(stages + stage * STAGE_BYTES, work.x + step * work.x_step, work.x_bytes, filled + stage);
    };
    auto slot = [&](u32 tile, int band) { return ring + (tile % W_STAGES * BANDS + band) * F::BYTES; };
    auto fetch_w = [&](u32 tile) {
        UNROLL for (int band = 0; band < BANDS; band++) {
            const char* from = work.bands[band] + (u64)tile * F::BYTES + threadIdx.x % 32 * 16;
            if (tile < work.tiles) fetch_tile<W>(shared_address(slot(tile, band)) + threadIdx.x % 32 * 16, from);
        }
        commit_copies();
    };
    _Pragma("unroll 1") for (u32 tile = 0; tile < W_STAGES; tile++) fetch_w(tile);
    if (threadIdx.x == 0) {
        for (u32 stage = 0; stage < X_STAGES; stage++) {
            init_barrier(filled + stage, 1);
            init_barrier(emptied + stage, WARPS);
        }
        for (u32 step = 0; step < min(steps, (u32)X_STAGES); step++) fetch_x(step, step);
    }
    __syncthreads();

    // Half a step is decoded while the half before it is being multiplied.
    Place place, previous, refilled;
    for (u32 tile = 0; tile < work.tiles; tile++) {
        await_copies<W_STAGES - 1>();
        __syncwarp();
        TileReader<W> readers[BANDS];
        UNROLL for (int band = 0; band < BANDS; band++) readers[band].open(slot(tile, band));
        UNROLL for (int i = 0; i < 2 * F::STEPS; i++) {
            const u32 step = tile * F::STEPS + i / 2, half = i % 2;
            u32 a[BANDS][16];
            UNROLL for (int band = 0; band < BANDS; band++) {
                readers[band].read(i / 2, a[band]);
                UNROLL for (int j = 0; j < 8; j++) pin(a[band][8 * half + j]);
            }
            if (half == 0) await_barrier(filled + place.stage, place.round);
            begin_products();
            UNROLL for (int j = 2 * half; j < 2 * half + 2; j++) {
                UNROLL for (int band = 0; band < BANDS; band++) {
                    wgmma<TILE_N, F::BRAIN>(sums[band], a[band] + 4 * j, stages + place.stage * STAGE_BYTES + 32 * j);
                }
            }
            commit_products();
            await_products<1>();
            if (half == 0) {
                if (step >= 1 && threadIdx.x % 32 == 0) arrive(emptied + previous.stage);
                continue;
            }
            // The other warps have most likely left the stage before the previous one.
            if (step >= 2 && threadIdx.x == 0 && step - 2 + X_STAGES < steps) {
                await_barrier(emptied + refilled.stage, refilled.round);
                fetch_x(step - 2 + X_STAGES, refilled.stage);
            }
            __syncwarp();
            refilled = previous, previous = place, place = place.next();
        }
        fetch_w(tile + W_STAGES);
    }
    await_products<0>();
    UNROLL for (int i = 0; i < BANDS * TILE_N / 2; i++) pin(sums[i / (TILE_N / 2)][i % (TILE_N / 2)]);
}
#else
DEVICE void multiply(const Work& work, char* stages, float (&sums)[BANDS][TILE_N / 2]) {
    const u32 lane = threadIdx.x % 32, steps = work.tiles * F::STEPS;
    auto fetch_x = [&](u32 step) {
        for (u32 at = 16 * threadIdx.x; step < steps && at < work.x_bytes; at += 16 * 32 * WARPS) {
            copy_async(shared_address(stages) + step % X_STAGES * STAGE_BYTES + at, work.x + step * work.x_step + at);
        }
        commit_copies();
    };
    for (u32 step = 0; step + 1 < X_STAGES; step++) fetch_x(step);
    for (u32 tile = 0; tile < work.tiles; tile++) {
        TileReader<W> readers[BANDS];
        UNROLL for (int band = 0; band < BANDS; band++) {
            const char* at = work.bands[band] + (u64)tile * F::BYTES;
            if (tile + 1 < work.tiles && 128 * lane < F::BYTES) prefetch(at + F::BYTES + 128 * lane);
            readers[band].open(at);
        }
        UNROLL for (int i = 0; i < F::STEPS; i++) {
            const u32 step = tile * F::STEPS + i;
            u32 a[BANDS][16];
            UNROLL for (int band = 0; band < BANDS; band++) readers[band].read(i, a[band]);
            await_copies<X_STAGES - 2>();
            __syncthreads();
            fetch_x(step + X_STAGES - 1);
            const char* row = stages + step % X_STAGES * STAGE_BYTES + lane % 8 * 128;
            UNROLL for (int half = 0; half < 2; half++) {
                UNROLL for (int n = 0; n < TILE_N / 8; n++) {
                    u32 b[4];
                    load_matrices<false>(b, row + 1024 * n + ((4 * half + lane / 8) ^ lane % 8) * 16);
                    UNROLL for (int band = 0; band < BANDS; band++) {
                        mma<F::BRAIN>(sums[band] + 4 * n, a[band] + 8 * half, b[0], b[1]);
                        mma<F::BRAIN>(sums[band] + 4 * n, a[band] + 8 * half + 4, b[2], b[3]);
                    }
                }
            }
        }
    }
}
#endif

DEVICE void run(const Params& p) {
    __shared__ float row_scales[TILE_N];
    __shared__ u32 result_rows[TILE_N];
    await_inputs(p);
    // Neighbouring blocks share their weights, or else their rows of x.
    const u32 n_tile = p.shares_x ? blockIdx.x / p.m_tiles : blockIdx.x % p.n_tiles;
    const u32 m_tile = p.shares_x ? blockIdx.x % p.m_tiles : blockIdx.x / p.n_tiles;
    uint4 tile = {0, n_tile * TILE_N, min(p.n - n_tile * TILE_N, (u32)TILE_N), 0};
    if (p.tiles) tile = ((const uint4*)p.tiles)[n_tile];
    const u32 expert = tile.x, first_row = tile.y, rows = tile.z;
    if (rows == 0) return;
    float row_scale = 0;
    u32 result_row = first_row + threadIdx.x;
    if (threadIdx.x < rows) {
        row_scale = ((const float*)p.scales)[result_row];
        if (p.tiles) result_row = ((const u32*)p.choices)[result_row];
    }

    constexpr int RESULTS = GLU ? 1 : BANDS;
    const u32 lane = threadIdx.x % 32, first_band = (m_tile * WARPS + threadIdx.x / 32) * RESULTS;
    const u32 bands = (p.m + 15) / 16, band_tiles = (p.k + F::LEN - 1) / F::LEN;
    const u32 first_tile = blockIdx.y * p.split_tiles;
    Work work;
    UNROLL for (int band = 0; band < BANDS; band++) {
        u64 index = (u64)expert * bands + min(first_band + band % RESULTS, bands - 1);
        work.bands[band] = (GLU && band ? p.up : p.w) + (index * band_tiles + first_tile) * F::BYTES;
    }
    work.x_step = 128ull * p.staged_rows;
    work.x = p.x + first_tile * F::STEPS * work.x_step + 128ull * first_row;
    work.x_bytes = (rows + 7) / 8 * 1024;
    work.tiles = min(p.split_tiles, band_tiles - first_tile);

    float sums[BANDS][TILE_N / 2] = {};
    multiply(work, dynamic_shared() + (-shared_address(dynamic_shared()) & 1023), sums);
    if (threadIdx.x < TILE_N) row_scales[threadIdx.x] = row_scale, result_rows[threadIdx.x] = result_row;
    __syncthreads();

    // All the addends of a batch of rows are loaded before any result is stored.
    constexpr int BATCH = TILE_N < 32 ? TILE_N / 4 : 8;
    const u32 first_m = 16 * first_band + lane / 4;
    float* out = (float*)p.out + (u64)blockIdx.y * p.n * p.m + first_m;
    float w_scales[2 * RESULTS];
    UNROLL for (int j = 0; j < 2 * RESULTS; j++) {
        w_scales[j] = W_IS_SCALED ? ((const float*)p.w_scales)[min(first_m + 8 * j, p.m - 1)] : 1;
    }
    UNROLL for (int first = 0; first < TILE_N / 4; first += BATCH) {
        float addends[BATCH][2 * RESULTS];
        UNROLL for (int i = 0; i < BATCH; i++) {
            u32 n = (first + i) / 2 * 8 + lane % 4 * 2 + i % 2;
            const float* addend = (const float*)p.addend.at(result_rows[n], expert) + first_m;
            UNROLL for (int j = 0; j < 2 * RESULTS; j++) {
                bool adds = !GLU && p.addend.present() && n < rows && first_m + 8 * j < p.m;
                addends[i][j] = adds ? addend[8 * j] : 0;
            }
        }
        UNROLL for (int i = 0; i < BATCH; i++) {
            u32 n = (first + i) / 2 * 8 + lane % 4 * 2 + i % 2;
            float scale = row_scales[n], *row = out + (u64)result_rows[n] * p.m;
            UNROLL for (int j = 0; j < 2 * RESULTS; j++) {
                int at = (first + i) / 2 * 4 + j % 2 * 2 + i % 2;
                float y = sums[j / 2][at] * scale * w_scales[j];
                y = GLU ? glu(GLU, y, sums[BANDS - 1][at] * scale) : y + addends[i][j];
                if (n < rows && first_m + 8 * j < p.m) row[8 * j] = y;
            }
        }
    }
}
