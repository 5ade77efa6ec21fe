// The gradients of attention on the tensor cores, from the rows of staged.cuh. A block holds ROWS
// queries and passes their keys, for dq; or, if it HOLDS_KEYS, holds keys and passes their queries, for
// dk and dv. So each result has one owner, and is the same in every run.
//
//                    TILE passing rows, in a ring of two
//                   ┌─────────────────────────────┐
//     warp 0: 16    │ scores = left · leftᵀ       │    dq or dk += slopes · left
//     …  held rows  │ pulls  = right · rightᵀ     │    dv += weights · right
//     warp 3        └─────────────────────────────┘
//
// blockIdx.y chooses SPAN columns of the results.
#include "flash_attn/staged.cuh"

constexpr u32 THREADS = 128;

DEVICE void fetch(char* to, const char* from, u32 rows) {
    for (u32 at = 16 * threadIdx.x; at < rows * PITCH; at += 16 * THREADS) copy_async(shared_address(to) + at, from + at);
}

// The dot products of the warp's 16 rows with a tile's.
template <bool BRAIN> DEVICE void multiply(const char* held, const char* tile, float (&dots)[TILE / 2]) {
    const u32 lane = threadIdx.x % 32;
    UNROLL for (u32 at = 0; at < LEN; at += 16) {
        u32 a[4], b[4];
        load_matrices<false>(a, held + lane % 16 * PITCH + 2 * at + lane / 16 * 16);
        UNROLL for (u32 row = 0; row < TILE; row += 16) {
            load_matrices<false>(b, tile + (row + lane / 16 * 8 + lane % 8) * PITCH + 2 * at + lane / 8 % 2 * 16);
            mma<BRAIN>(dots + row / 2, a, b[0], b[1]);
            mma<BRAIN>(dots + row / 2 + 4, a, b[2], b[3]);
        }
    }
}

// Weighted sums of passing rows. Gradients are far under f16's range, so there each held row has a
// power of two that follows the largest of its factors so far.
template <bool BRAIN> struct Sums {
    float values[SPAN / 2] = {}, peaks[2] = {};

    DEVICE float scale(int row) const { return BRAIN ? 1 : fitting_scale(peaks[row]); }

    DEVICE void add(const float (&factors)[TILE / 2], const char* tile) {
        const u32 lane = threadIdx.x % 32;
        UNROLL for (int row = 0; !BRAIN && row < 2; row++) {
            float unit = inverse_scale(scale(row)), &peak = peaks[row];
            UNROLL for (u32 i = 0; i < TILE / 4; i++) peak = fmaxf(peak, fabsf(factors[i / 2 * 4 + 2 * row + i % 2]));
            UNROLL for (int step = 1; step < 4; step *= 2) peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, step));
            UNROLL for (u32 i = 0; i < SPAN / 4; i++) values[i / 2 * 4 + 2 * row + i % 2] *= unit * scale(row);
        }
        UNROLL for (u32 row = 0; row < TILE; row += 16) {
            u32 a[4], b[4];
            UNROLL for (int i = 0; i < 4; i++) {
                const float* pair = factors + row / 2 + 2 * i;
                a[i] = to_pair<BRAIN>(pair[0] * scale(i % 2), pair[1] * scale(i % 2));
            }
            UNROLL for (u32 at = 0; at < SPAN; at += 16) {
                load_matrices<true>(b, tile + (row + lane % 16) * PITCH + 2 * (SPAN * blockIdx.y + at) + lane / 16 * 16);
                mma<BRAIN>(values + at / 2, a, b[0], b[1]);
                mma<BRAIN>(values + at / 2 + 4, a, b[2], b[3]);
            }
        }
    }

    // Writes one of the lane's two rows as row `index` of `out`.
    DEVICE void store(int row, float factor, char* out, u64 index, u32 len) const {
        factor *= inverse_scale(scale(row));
        UNROLL for (u32 at = 0; at < SPAN; at += 8) {
            const u32 column = SPAN * blockIdx.y + at + threadIdx.x % 4 * 2;
            float2 pair = {values[at / 2 + 2 * row] * factor, values[at / 2 + 2 * row + 1] * factor};
            float* to = (float*)out + index * len + column;
            if (column >= len) break;
            if (len % 2 == 0) {
                *(float2*)to = pair;
            } else {
                to[0] = pair.x;
                if (column + 1 < len) to[1] = pair.y;
            }
        }
    }
};

// The passing rows, from the first to the last that meets a held one.
DEVICE uint2 rows_to_pass(const Params& p, u32 group, u32 block) {
    const uint2* bounds = (const uint2*)p.bounds + (u64)group * (HOLDS_KEYS ? p.passing_blocks : p.held_blocks);
    if (!HOLDS_KEYS) return bounds[block];
    u32 begin = ~0u, end = 0;
    for (u32 other = threadIdx.x; other < p.passing_blocks; other += THREADS) {
        const uint2 keys = bounds[other];
        if (keys.x < (block + 1) * ROWS && keys.y > block * ROWS) begin = min(begin, other * ROWS), end = (other + 1) * ROWS;
    }
    return {across_block(begin, ~0u, Least()), across_block(end, 0u, Greatest())};
}

DEVICE void run(const Params& p) {
    await_inputs(p);
    const u32 lane = threadIdx.x % 32, own_row = threadIdx.x / 32 * 16 + lane / 4;
    // The first keys and the last queries have the most work, so they start first.
    const u32 group = blockIdx.x % p.groups;
    const u32 block = (HOLDS_KEYS ? blockIdx.x : gridDim.x - 1 - blockIdx.x) / p.groups;
    char* ring = dynamic_shared() + ROWS * PITCH;
    const char* held = dynamic_shared() + threadIdx.x / 32 * 16 * PITCH;
    fetch(dynamic_shared(), p.held + ((u64)group * p.held_blocks + block) * ROWS * PITCH, ROWS);
    const uint2 rows = rows_to_pass(p, group, block);
    auto stage_of = [&](u32 first) { return ring + first / TILE % 2 * TILE * PITCH; };
    auto fetch_tile = [&](u32 first) {
        if (first < rows.y) fetch(stage_of(first), p.passing + ((u64)group * p.passing_blocks * ROWS + first) * PITCH, TILE);
        commit_copies();
    };
    fetch_tile(rows.x / TILE * TILE);

    Sums<AS_BF16> dq_or_dk;
    Sums<false> dv;
    for (u32 first = rows.x / TILE * TILE; first < rows.y; first += TILE) {
        await_copies<0>();
        __syncthreads();
        fetch_tile(first + TILE);
        const char* tile = stage_of(first);
        // The scores become the weights, and the pulls the slopes: the gradients of the scores.
        float scores[TILE / 2] = {}, pulls[TILE / 2] = {};
        multiply<AS_BF16>(held, tile, scores);
        multiply<false>(held + 2 * LEN, tile + 2 * LEN, pulls);
        UNROLL for (u32 i = 0; i < TILE / 2; i++) {
            const u32 row = own_row + i / 2 % 2 * 8, column = i / 4 * 8 + lane % 4 * 2 + i % 2;
            const char *own = dynamic_shared() + row * PITCH + 4 * LEN, *other = tile + column * PITCH + 4 * LEN;
            const Query query = *(const Query*)(HOLDS_KEYS ? other : own);
            const float unit = ((const Key*)(HOLDS_KEYS ? own : other))->unit;
            const u32 key = HOLDS_KEYS ? block * ROWS + row : first + column;
            bool seen = key - query.first < query.count;
            float exponent = scores[i] * (p.scale * LOG2_E), pull = pulls[i] * unit - query.delta;
            if (ADJUSTS && p.softcap != 0) {
                float squashed = tanhf(scores[i] * p.scale / p.softcap);
                exponent = LOG2_E * p.softcap * squashed, pull *= 1 - squashed * squashed;
            }
            if (ADJUSTS && p.mask.present() && seen) {
                float mask = p.mask.get((HOLDS_KEYS ? first + column : block * ROWS + row) / p.sharers, key);
                seen = mask != -INF, exponent += LOG2_E * mask;
            }
            const float weight = quick_exp2(exponent - query.lse);
            scores[i] = seen ? weight : 0, pulls[i] = seen ? weight * pull : 0;
        }
        dq_or_dk.add(pulls, tile);
        if (HOLDS_KEYS) dv.add(scores, tile + 2 * LEN);
    }
    await_copies<0>();

    UNROLL for (int i = 0; i < 2; i++) {
        const u32 row = block * ROWS + own_row + 8 * i;
        if (row >= p.rows) break;
        const u32 ratio = HOLDS_KEYS ? 1 : p.sharers;
        const u64 index = ((u64)(row / ratio) * p.groups + group) * ratio + row % ratio;
        dq_or_dk.store(i, p.scale, p.dq_or_dk, index, p.depth);
        if (HOLDS_KEYS) dv.store(i, 1, p.dv, index, p.width);
    }
}
