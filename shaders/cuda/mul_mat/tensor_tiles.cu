// A product of packed weights with many rows of x, on the tensor cores.
//
//                     TILE_N rows of x: shared by the block, in a ring of X_STAGES steps of 64
//                    ┌──────────────┐
//     warp 0, BANDS  │ sums         │   Each warp decodes its own bands straight into the registers
//     …              │              │   that the tensor cores read. With a GLU its two bands are the
//     warp 7         │              │   same rows of the gate and of `up`.
//                    └──────────────┘
//
// With WGMMA, a third warpgroup starts bulk copies: of x, and of every band into a ring of W_STAGES
// tiles. Without, `mma` does the same work, and weights come from global memory.
// blockIdx.y is a split of K, whose sums are stored apart.
#include "math.cuh"
#include "packed.cuh"
#if WGMMA
#include "hopper.cuh"
#endif

using F = Format<W>;
constexpr u32 WARPS = 8, STAGE_BYTES = 128 * TILE_N;
constexpr int RESULTS = GLU ? 1 : BANDS;

// The operands of one block, from the start of its split.
struct Work {
    const char *w, *up, *x;
    u64 x_step, band_bytes;
    u32 x_bytes, tiles, first_band, last_band;

    DEVICE const char* band(u32 warp, u32 own) const {
        return (GLU && own ? up : w) + min(first_band + warp * RESULTS + own % RESULTS, last_band) * band_bytes;
    }
};

#if WGMMA
constexpr u32 W_STAGE_BYTES = WARPS * BANDS * F::BYTES;

struct Rings {
    char *x_stages = aligned_shared(), *w_stages = x_stages + X_STAGES * STAGE_BYTES;
    Ring<X_STAGES> x = {(u64*)(w_stages + W_STAGES * W_STAGE_BYTES)};
    Ring<W_STAGES> w = {x.barriers + 2 * X_STAGES};
};

DEVICE void fetch_x(const Work& work, Rings rings) {
    for (u32 step = 0; step < work.tiles * F::STEPS; step++, rings.x.advance()) {
        u64* filled = rings.x.refill(work.x_bytes);
        copy_bulk(rings.x_stages + rings.x.stage * STAGE_BYTES, work.x + step * work.x_step, work.x_bytes, filled);
    }
}

// A lane takes a band.
DEVICE void fetch_w(const Work& work, Rings rings) {
    const u32 lane = threadIdx.x % 32;
    const char* from = work.band(lane / BANDS, lane % BANDS);
    for (u32 tile = 0; tile < work.tiles; tile++, from += F::BYTES, rings.w.advance()) {
        if (lane == 0) rings.w.refill(W_STAGE_BYTES);
        __syncwarp();
        char* to = rings.w_stages + rings.w.stage * W_STAGE_BYTES + lane * F::BYTES;
        if (lane < WARPS * BANDS) copy_bulk(to, from, F::BYTES, rings.w.barriers + rings.w.stage);
    }
}

template <u32 D = W> DEVICE void multiply(const Work& work, Rings rings, float (&sums)[BANDS][TILE_N / 2]) {
    // An operand is decoded while the one before it is being multiplied.
    for (u32 tile = 0; tile < work.tiles; tile++, rings.w.advance()) {
        TileReader<D> readers[BANDS];
        u32 low[BANDS][F::LOW], high[BANDS][2];
        auto load_planes = [&](int step) {
            UNROLL for (int band = 0; !is_float(D) && band < BANDS; band++) {
                TileReader<D>::load_planes(readers[band].tile, step, low[band], high[band]);
            }
        };
        rings.w.await();
        UNROLL for (int band = 0; band < BANDS; band++) {
            readers[band].open(rings.w_stages + rings.w.stage * W_STAGE_BYTES + (threadIdx.x / 32 * BANDS + band) * F::BYTES);
        }
        load_planes(0);
        UNROLL for (int i = 0; i < 4 * F::STEPS; i++) {
            const int step = i / 4, j = i % 4;
            u32 a[BANDS][16];
            UNROLL for (int band = 0; band < BANDS; band++) {
                if constexpr (is_float(D)) readers[band].read(step, a[band]);
                UNROLL for (int pair = 4 * j; pair < 4 * j + 4; pair++) {
                    if constexpr (!is_float(D)) a[band][pair] = readers[band].decode(low[band], high[band], step, pair);
                }
            }
            if (j == 3 && step + 1 < F::STEPS) load_planes(step + 1);
            UNROLL for (int pair = 0; pair < 4 * BANDS; pair++) pin(a[pair % BANDS][4 * j + pair / BANDS]);
            if (j == 0) rings.x.await();
            begin_products();
            const u32 x = shared_address(rings.x_stages) + rings.x.stage * STAGE_BYTES + 32 * j;
            UNROLL for (int band = 0; band < BANDS; band++) wgmma<TILE_N, F::BRAIN>(sums[band], a[band] + 4 * j, x);
            commit_products();
            if (i + 1 == 4 * F::STEPS) rings.w.release(rings.w.stage);
            await_products<1>();
            if (j == 0 && (step > 0 || tile > 0)) rings.x.release_previous();
            if (j == 3) rings.x.advance();
        }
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
            const char* at = work.band(threadIdx.x / 32, band) + (u64)tile * F::BYTES;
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
#if WGMMA
    const Rings rings;
    if (threadIdx.x == 0) rings.x.init(), rings.w.init();
    __syncthreads();
#endif
    await_inputs(p);
    // Neighbouring blocks share their weights, or else their rows of x.
    const u32 n_tile = p.shares_x ? blockIdx.x / p.m_tiles : blockIdx.x % p.n_tiles;
    const u32 m_tile = p.shares_x ? blockIdx.x % p.m_tiles : blockIdx.x / p.n_tiles;
    uint4 tile = {0, n_tile * TILE_N, min(p.n - n_tile * TILE_N, (u32)TILE_N), 0};
    if (p.tiles) tile = ((const uint4*)p.tiles)[n_tile];
    const u32 expert = tile.x, first_row = tile.y, rows = tile.z;
    if (rows == 0) return;

    const u32 bands = (p.m + 15) / 16, band_tiles = (p.k + F::LEN - 1) / F::LEN;
    const u32 first_tile = blockIdx.y * p.split_tiles;
    const u64 offset = ((u64)expert * bands * band_tiles + first_tile) * F::BYTES;
    Work work = {p.w + offset, p.up + offset};
    work.x_step = 128ull * p.staged_rows, work.band_bytes = (u64)band_tiles * F::BYTES;
    work.x = p.x + first_tile * F::STEPS * work.x_step + 128ull * first_row;
    work.x_bytes = (rows + 7) / 8 * 1024;
    work.tiles = min(p.split_tiles, band_tiles - first_tile);
    work.first_band = m_tile * WARPS * RESULTS, work.last_band = bands - 1;
#if WGMMA
    if (warp_number() >= WARPS) {
        give_registers();
        if (threadIdx.x / 32 == WARPS) fetch_w(work, rings);
        else if (threadIdx.x == 32 * (WARPS + 1)) fetch_x(work, rings);
        return;
    }
    take_registers();
#else
    char* rings = dynamic_shared() + (-shared_address(dynamic_shared()) & 1023);
#endif

    float row_scale = 0, sums[BANDS][TILE_N / 2] = {};
    u32 result_row = first_row + threadIdx.x;
    if (threadIdx.x < rows) {
        row_scale = ((const float*)p.scales)[result_row];
        if (p.tiles) result_row = ((const u32*)p.choices)[result_row];
    }
    multiply(work, rings, sums);
    if (threadIdx.x < TILE_N) row_scales[threadIdx.x] = row_scale, result_rows[threadIdx.x] = result_row;
    asm volatile("bar.sync 1, %0;" :: "n"(32 * WARPS) : "memory");

    // All the addends of a batch of rows are loaded before any result is stored.
    constexpr int BATCH = TILE_N < 32 ? TILE_N / 4 : 8;
    const u32 lane = threadIdx.x % 32, first_m = 16 * (work.first_band + threadIdx.x / 32 * RESULTS) + lane / 4;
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
