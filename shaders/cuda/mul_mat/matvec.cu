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
#include "mul_mat/one_row.cuh"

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
    constexpr bool BARE = ONE_ROW && !is_float(D);
    const u32 lane = threadIdx.x % 32, warp = warp_number(), warps = blockDim.x / 32;
    const u32 columns = ONE_ROW ? 1 : p.columns;
    const u32 chunks = (p.k + 255) / 256, x_pitch = 512 * chunks + 16;
    char* ring = dynamic_shared() + warp * STAGES * F::BYTES;
    char* x = dynamic_shared() + p.ring_bytes;
    float* x_sums = (float*)(x + columns * x_pitch);
    float* scales = x_sums + (ONE_ROW ? 16 * chunks : 0);
    float* squares = scales + columns * chunks;
    float* partials = squares + columns * chunks;

    const u32 first_band = (blockIdx.x - part.first_block) * part.block_bands;
    const u32 bands = min(part.block_bands, (part.m + 15) / 16 - first_band);
    const u32 band_tiles = (p.k + F::LEN - 1) / F::LEN, matrix_tiles = bands * band_tiles;
    const u32 tiles = part.glu ? 2 * matrix_tiles : matrix_tiles, share = (tiles + warps - 1) / warps;
    const u32 begin = min(warp * share, tiles), end = min(begin + share, tiles);

    u32 token = 0, choice = 0, expert = 0;
    if (p.experts.present()) token = blockIdx.y / p.used, choice = blockIdx.y % p.used;
    // Tiles are fetched in order, so the lane's part of the next one is mostly a step further on.
    const char *next, *up;
    const u32 own_ring = shared_address(ring) + 16 * lane;
    auto fetch = [&](u32 tile, u32 stage) {
        if (tile == matrix_tiles) next = up;
        if (tile < end) fetch_tile<D>(own_ring + stage * F::BYTES, next);
        next += F::BYTES;
        commit_copies();
    };
    // A bad id fails the run, and the block goes on with the first expert.
    auto fill_ring = [&] {
        if (p.experts.present()) {
            const u64 id = p.experts.integer(token, choice);
            if (id >= p.expert_count) report_bad_index(p);
            else expert = id;
        }
        const u64 offset = ((u64)expert * ((part.m + 15) / 16) + first_band) * band_tiles * F::BYTES + 16 * lane;
        up = part.up + offset;
        next = begin < matrix_tiles ? part.w.start + offset + (u64)begin * F::BYTES : up + (u64)(begin - matrix_tiles) * F::BYTES;
        _Pragma("unroll 1") for (u32 stage = 0; stage < STAGES; stage++) fetch(begin + stage, stage);
    };
    const bool starts_early = part.w.settled && is_settled(p.experts);
    if (starts_early && p.experts.present()) drop_cached_lines();
    if (starts_early) fill_ring();
    // The last threads end the work, since the last warp has the fewest tiles.
    const u32 own = blockDim.x - 1 - threadIdx.x, pairs = 8 * bands;
    auto ending_of = [&](u32 i) {
        u32 column = ONE_ROW ? 0 : i / pairs;
        return prepare_ending(p, part, 16 * first_band + 2 * (i - column * pairs), blockIdx.y + column, expert);
    };
    Ending ending;
    const bool ends_early = STORES_HEADS && is_settled(part.addend, part.rows, part.rope.positions, part.rope.factors);
    if (ends_early && own < pairs * columns) ending = ending_of(own);

    // The chunks of all rows of x are one list of items, and a warp takes BATCH of them at a time.
    const u32 items = columns * chunks;
    auto column_of = [&](u32 item) { return ONE_ROW ? 0 : min(item, items - 1) / chunks; };
    auto run_of = [&](u32 item) { return 32 * (item - column_of(item) * chunks) + lane; };
    float gains[BATCH][8];
    auto fetch_gains = [&](u32 first) {
        UNROLL for (int i = 0; NORMALISES && i < BATCH; i++) read_gains(p.gain, 8 * run_of(first + i * warps), p.k, gains[i]);
    };
    if (!is_settled(p.gain)) await_inputs(p);
    fetch_gains(warp);
    // The next kernel's weights should not be asked for before this one's.
    await_inputs(p, !starts_early);

    _Pragma("unroll 1") for (u32 first = warp; first == warp || first < items; first += BATCH * warps) {
        float values[BATCH][8];
        UNROLL for (int i = 0; i < BATCH; i++) {
            u32 item = first + i * warps;
            read_run(p.x, p.x.at(token + column_of(item), choice), p.x.strides[2], 8 * run_of(item), p.k, values[i]);
        }
        // x would arrive behind the weights if they were asked for first.
        if (first != warp) fetch_gains(first);
        else if (!starts_early) fill_ring();
        UNROLL for (int i = 0; i < BATCH; i++) {
            u32 item = first + i * warps, run = run_of(item);
            if (item >= items) break;
            if (NORMALISES) {
                float sum_of_squares = 0;
                apply_gains(gains[i], values[i], sum_of_squares);
                sum_of_squares = across_warp(sum_of_squares, Sum());
                if (lane == 0) squares[item] = sum_of_squares;
            }
            // Magnitudes are ordered as their bits are.
            float scale = fitting_scale(__uint_as_float(~least_in_warp(~__float_as_uint(peak_of(values[i])))));
            store_scaled(F::BRAIN, x + column_of(item) * x_pitch + (BARE ? swizzled_run(run) : 16 * run), values[i], scale);
            if (lane == 0) scales[item] = inverse_scale(scale);
            if (!BARE) continue;
            float sum = 0;
            UNROLL for (int j = 0; j < 8; j++) sum += from_f16(to_f16(values[i][j]));
            UNROLL for (int step = 1; step < F::GROUP / 8; step *= 2) sum += __shfl_xor_sync(~0u, sum, step);
            if (lane % (F::GROUP / 8) == 0) x_sums[run / (F::GROUP / 8)] = sum;
        }
        // A batch of one or two is all of the warp's items.
        if (BATCH <= 2) break;
    }
    __syncthreads();
    if (!starts_early) let_next_kernel_start();
    if (!ends_early && own < pairs * columns) ending = ending_of(own);

    // Lanes past the last row of x repeat it.
    const char* x_row = x + min(lane % 8, columns - 1) * x_pitch + lane / 8 * 16;
    const u32 column = lane % 4 * 2;
    float sums[4] = {};
    u32 strip = begin / band_tiles, along = begin % band_tiles, stage = 0;
    for (u32 tile = begin; tile < end; tile++) {
        await_copies<STAGES - 1>();
        __syncwarp();
        float even[4] = {}, odd[4] = {};
        if constexpr (BARE) {
            float2 parts = OneRow<D>::multiply(ring + stage * F::BYTES, x, x_sums, along);
            even[0] = parts.x, even[2] = parts.y;
        } else {
            TileReader<D> reader;
            reader.open(ring + stage * F::BYTES);
            UNROLL for (int step = 0; step < F::STEPS; step++) {
                u32 a[16], b[4];
                reader.read(step, a);
                UNROLL for (int half = 0; half < 2; half++) {
                    load_matrices<false>(b, x_row + 2 * (along * F::LEN + 64 * step + 32 * half));
                    mma<F::BRAIN>(even, a + 8 * half, b[0], b[1]);
                    mma<F::BRAIN>(odd, a + 8 * half + 4, b[2], b[3]);
                }
            }
        }
        __syncwarp();
        fetch(tile + STAGES, stage);
        stage = stage + 1 == STAGES ? 0 : stage + 1;
        UNROLL for (int i = 0; i < 4; i += ONE_ROW ? 2 : 1) {
            float scale = scales[min(column + i % 2, columns - 1) * chunks + along * F::LEN / 256];
            sums[i] += (BARE ? even[i] : even[i] + odd[i]) * scale;
        }
        if (++along < band_tiles && tile + 1 < end) continue;
        // Both the strip and the warp only grow along the list, so their sum names this piece.
        UNROLL for (int i = 0; i < 4; i += ONE_ROW ? 2 : 1) {
            UNROLL for (int step = 1; BARE && step < 4; step *= 2) sums[i] += __shfl_xor_sync(~0u, sums[i], step);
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
        if (NORMALISES) {
            float sum = 0;
            _Pragma("unroll 8") for (u32 chunk = 0; chunk < chunks; chunk++) sum += squares[column * chunks + chunk];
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
