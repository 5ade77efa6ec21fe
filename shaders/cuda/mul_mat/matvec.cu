// Up to three products of packed weights, of dtype W or OTHER_W, with the same few rows of x.
//
// A block takes some bands of one product: its strips, twice as many for a GLU. Their tiles are one
// list, cut evenly among the warps:
//
//     strip 0           strip 1           strip 2
//     [ warp 0   ][ warp 1   ][ warp 2   ][ warp 3   ]...
//
// Each warp streams its tiles through its own ring of STAGES tiles, which it fills while the kernel
// before is still running. x lies in shared memory as 16-bit floats, with a scale for every 256,
// and is the narrow side of `mma`, so eight rows cost what one does.
//
// With experts, blockIdx.y is one choice of one token.
#include "math.cuh"
#include "mul_mat/input.cuh"

// What one pair of results needs besides its sums.
struct Ending {
    float2 addend, turn;
    i64 row;
};

template <class Part>
DEVICE Ending prepare_ending(const Params& p, const Part& part, u32 m, u32 row, u32 expert) {
    Ending ending = {{0, 0}, {1, 0}, row};
    if (m >= part.m) return ending;
    if (part.addend.present()) {
        ending.addend.x = *(const float*)part.addend.at(row, expert, m);
        ending.addend.y = *(const float*)part.addend.at(row, expert, min(m + 1, part.m - 1));
    }
    if (!STORES_HEADS) return ending;
    if (part.rows.present()) {
        ending.row = part.rows.integer(row);
        if (ending.row < -1 || ending.row >= (i64)part.row_count) {
            report_bad_index(p, part.blame);
            ending.row = -1;
        }
    }
    if (part.rope.positions.present() && m % part.rope.width < part.rope.dims) {
        ending.turn = rotation(part.rope, row, m % part.rope.width / 2);
    }
    return ending;
}

template <u32 D, class Part> DEVICE void multiply(const Params& p, const Part& part) {
    using F = Format<D>;
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
    const u32 columns = ONE_ROW ? 1 : p.columns;
    const u32 chunks = (p.k + 255) / 256, x_pitch = 512 * chunks + 16;
    char* ring = dynamic_shared() + warp * STAGES * F::BYTES;
    char* x = dynamic_shared() + p.ring_bytes;
    float* scales = (float*)(x + columns * x_pitch);
    float* squares = scales + columns * chunks;
    float* partials = squares + columns * chunks;

    const u32 first_band = (blockIdx.x - part.first_block) * part.block_bands;
    const u32 bands = min(part.block_bands, (part.m + 15) / 16 - first_band);
    const u32 band_tiles = (p.k + F::LEN - 1) / F::LEN, matrix_tiles = bands * band_tiles;
    const u32 tiles = part.glu ? 2 * matrix_tiles : matrix_tiles, share = (tiles + warps - 1) / warps;
    const u32 begin = min(warp * share, tiles), end = min(begin + share, tiles);

    const bool starts_early = !p.experts.present() && part.w.settled;
    if (!starts_early) await_inputs(p);
    u32 token = 0, choice = 0, expert = 0;
    if (p.experts.present()) {
        token = blockIdx.y / p.used, choice = blockIdx.y % p.used;
        u64 id = p.experts.integer(token, choice);
        if (id >= p.expert_count) return report_bad_index(p);
        expert = id;
    }
    const u64 offset = ((u64)expert * ((part.m + 15) / 16) + first_band) * band_tiles * F::BYTES;
    auto source = [&](u32 tile) {
        return tile < matrix_tiles ? part.w.start + offset + (u64)tile * F::BYTES
                                   : part.up + offset + (u64)(tile - matrix_tiles) * F::BYTES;
    };
    auto fetch = [&](u32 tile, u32 stage) {
        if (tile < end) fetch_tile<D>(ring + stage * F::BYTES, source(tile));
        commit_copies();
    };
    _Pragma("unroll 1") for (u32 stage = 0; stage < STAGES; stage++) fetch(begin + stage, stage);
    if (starts_early) {
        if (VECTORS && p.gain.present() && 32 * threadIdx.x < p.k) prefetch(p.gain.at(32 * threadIdx.x));
        for (u32 tile = begin + STAGES; tile < min(end, begin + STAGES + p.tiles_ahead); tile++) {
            if (128 * lane < F::BYTES) prefetch(source(tile) + 128 * lane);
        }
        await_inputs(p);
    }

    // The last threads end the work, since the first are the likeliest to be busy with x.
    const u32 own = blockDim.x - 1 - threadIdx.x, pairs = 8 * bands;
    auto ending_of = [&](u32 i) {
        u32 column = ONE_ROW ? 0 : i / pairs;
        return prepare_ending(p, part, 16 * first_band + 2 * (i - column * pairs), blockIdx.y + column, expert);
    };
    Ending ending;
    if (own < pairs * columns) ending = ending_of(own);

    for (u32 column = 0; column < columns; column++) {
        const char* row = p.x.at(token + column, choice);
        for (u32 first = warp; first < chunks; first += BATCH * warps) {
            float values[BATCH][8];
            UNROLL for (int i = 0; i < BATCH; i++) {
                read_run(p.x, row, p.x.strides[2], 256 * (first + i * warps) + 8 * lane, p.k, values[i]);
            }
            UNROLL for (int i = 0; i < BATCH; i++) {
                u32 chunk = first + i * warps, at = 256 * chunk + 8 * lane;
                if (chunk >= chunks) break;
                float sum = 0, peak = apply_gain(p.gain, at, p.k, values[i], sum);
                float scale = fitting_scale(across_warp(peak, Greatest()));
                sum = across_warp(sum, Sum());
                store_scaled(F::BRAIN, x + column * x_pitch + 2 * at, values[i], scale);
                if (lane == 0) {
                    scales[column * chunks + chunk] = inverse_scale(scale);
                    squares[column * chunks + chunk] = sum;
                }
            }
        }
    }
    __syncthreads();

    // Lanes past the last row of x repeat it.
    const char* x_row = x + min(lane % 8, columns - 1) * x_pitch + lane / 8 * 16;
    const u32 column = lane % 4 * 2;
    float sums[4] = {};
    u32 strip = begin / band_tiles, along = begin % band_tiles, stage = 0;
    for (u32 tile = begin; tile < end; tile++) {
        await_copies<STAGES - 1>();
        __syncwarp();
        TileReader<D> reader;
        reader.open(ring + stage * F::BYTES);
        float even[4] = {}, odd[4] = {};
        UNROLL for (int step = 0; step < F::STEPS; step++) {
            u32 a[16], b[4];
            reader.read(step, a);
            UNROLL for (int half = 0; half < 2; half++) {
                load_matrices<false>(b, x_row + 2 * (along * F::LEN + 64 * step + 32 * half));
                mma<F::BRAIN>(even, a + 8 * half, b[0], b[1]);
                mma<F::BRAIN>(odd, a + 8 * half + 4, b[2], b[3]);
            }
        }
        __syncwarp();
        fetch(tile + STAGES, stage);
        stage = stage + 1 == STAGES ? 0 : stage + 1;
        UNROLL for (int i = 0; i < 4; i++) {
            float scale = scales[min(column + i % 2, columns - 1) * chunks + along * F::LEN / 256];
            sums[i] += (even[i] + odd[i]) * scale;
        }
        if (++along < band_tiles && tile + 1 < end) continue;
        // Both the strip and the warp only grow along the list, so their sum names this piece.
        UNROLL for (int i = 0; i < 4; i++) {
            u32 at = ((strip + warp) * columns + column + i % 2) * 16 + pair_row(lane, i / 2);
            if (column + i % 2 < columns) partials[at] = sums[i];
            sums[i] = 0;
        }
        strip++, along = 0;
    }
    __syncthreads();

    for (u32 i = own; i < pairs * columns; i += blockDim.x) {
        if (i != own) ending = ending_of(i);
        u32 column = ONE_ROW ? 0 : i / pairs, pair = i - column * pairs, m = 16 * first_band + 2 * pair;
        if (m >= part.m || ending.row < 0) continue;
        float norm = 1;
        if (p.gain.present()) {
            float sum = 0;
            for (u32 chunk = 0; chunk < chunks; chunk++) sum += squares[column * chunks + chunk];
            norm = rsqrtf(sum / p.k + p.eps);
        }
        auto total = [&](u32 strip) {
            float2 sum = {0, 0};
            for (u32 w = strip * band_tiles / share; w * share < (strip + 1) * band_tiles; w++) {
                const float* piece = partials + ((strip + w) * columns + column) * 16 + pair % 8 * 2;
                sum.x += piece[0], sum.y += piece[1];
            }
            return float2{sum.x * norm, sum.y * norm};
        };
        float2 y = total(pair / 8);
        if (part.glu) {
            float2 up = total(bands + pair / 8);
            y = {glu(part.glu, y.x, up.x), glu(part.glu, y.y, up.y)};
        }
        y = {y.x + ending.addend.x, y.y + ending.addend.y};
        if (STORES_HEADS && part.rope.positions.present() && m % part.rope.width < part.rope.dims) {
            y = {y.x * ending.turn.x - y.y * ending.turn.y, y.x * ending.turn.y + y.y * ending.turn.x};
        }
        u32 dtype = STORES_HEADS ? part.out.dtype : F32;
        char* out = part.out.at(ending.row, m);
        if (dtype == F32 && part.m % 2 == 0) {
            *(float2*)out = y;
            continue;
        }
        store(dtype, out, y.x);
        if (m + 1 < part.m) store(dtype, out + float_bytes(dtype), y.y);
    }
}

DEVICE void run(const Params& p) {
    u32 index = 0;
    while (index + 1 < p.part_count && blockIdx.x >= p.parts[index + 1].first_block) index++;
    if (W == OTHER_W || p.parts[index].w.dtype == W) multiply<W>(p, p.parts[index]);
    else multiply<OTHER_W>(p, p.parts[index]);
}
