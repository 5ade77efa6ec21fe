// Attention on the tensor cores, for heads of up to LEN values. The rows of a block are queries that
// share a key head: token by token, and in each token head by head. Tiles of KEYS keys pass through
// a ring of STAGES in shared memory, as f16 or AS_BF16.
//
//     many queries: 64 rows                   FEW queries: 16 rows
//     warp 0 [ all the tile's keys ]          [ warp 0 | warp 1 | warp 2 | warp 3 ]
//     …                                       and blockIdx.y splits a long range; the last block
//     warp 3 [ all the tile's keys ]          to end merges the splits
//
// A hidden key has the weight 0, which does not hide a NaN. So a row whose result is not finite is
// computed again, key by key.
#include "flash_attn/query.cuh"

constexpr u32 WARPS = 4, ROWS = FEW ? 16 : 16 * WARPS, OWN_KEYS = FEW ? KEYS / WARPS : KEYS;
constexpr u32 PITCH = 2 * LEN + 16, TILE_BYTES = KEYS * PITCH;
// A row of sums is its values, its top score and its total.
constexpr u32 SUMS_PITCH = LEN + 8, N = LEN / 32;

__device__ __noinline__ void attend_again(const Params& p, u32 token, u32 head) {
    for (u32 first = 0; first < p.v_len; first += 32) {
        Sums<1> sums;
        attend(p, K_DTYPE, V_DTYPE, token, head, range_of(p, token), 1, first, sums);
        sums.finish(p, token, head, first);
    }
}

// Brings keys from `first` on into a tile, with zeros from `end` on and past `len` values.
DEVICE void fetch(char* tile, const View& view, u32 dtype, u32 len, u32 group, u32 first, u32 end) {
    constexpr u32 RUNS = LEN / 8, AT_ONCE = 32 * WARPS / RUNS;
    const u32 at = threadIdx.x % RUNS * 8, own = threadIdx.x / RUNS;
    const char* row = view.at(group, first + own);
    char* to = tile + own * PITCH + 2 * at;
    if (COPIES) {
        UNROLL for (u32 key = 0; key < KEYS; key += AT_ONCE) {
            bool valid = first + own + key < end && at < len;
            copy_async(shared_address(to) + key * PITCH, valid ? row + key * view.strides[1] + 2 * at : view.start, valid);
        }
        return;
    }
    _Pragma("unroll 1") for (u32 key = 0; key < KEYS; key += AT_ONCE) {
        auto value = [&](u32 i) {
            bool valid = first + own + key < end && at + i < len;
            return valid ? value_in_row(dtype, row + key * view.strides[1], view.strides[2], at + i) : 0;
        };
        DECODING_LOOP for (u32 i = 0; i < 8; i++) store(AS_BF16 ? BF16 : F16, to + key * PITCH + 2 * i, value(i));
    }
}

DEVICE void run(const Params& p) {
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, column = lane % 4 * 2;
    // The last queries see the most keys, so they start first.
    const u32 groups = p.heads / p.ratio, group = blockIdx.x % groups;
    const u32 first_row = (gridDim.x - 1 - blockIdx.x) / groups * ROWS;
    const u32 rows = min(ROWS, p.tokens * p.ratio - first_row), warp_row = FEW ? 0 : 16 * warp;

    const bool starts_early = is_settled(p.ranges);
    if (!starts_early) await_inputs(p);
    u32 begin = ~0u, end = 0;
    for (u32 row = lane; row < rows; row += 32) {
        uint2 range = range_of(p, (first_row + row) / p.ratio);
        if (range.x < range.y) begin = min(begin, range.x), end = max(end, range.y);
    }
    end = across_warp(end, Greatest());
    begin = min(across_warp(begin, Least()), end);
    const u32 share = max(((end - begin + gridDim.y - 1) / gridDim.y + KEYS - 1) / KEYS * KEYS, p.least_share);
    const u32 splits = max((end - begin + share - 1) / share, 1u);
    if (blockIdx.y >= splits) return;
    begin += blockIdx.y * share, end = min(end, begin + share);

    u32 tokens[2];
    uint2 ranges[2];
    const char* queries[2];
    UNROLL for (int i = 0; i < 2; i++) {
        u32 row = first_row + min(warp_row + lane / 4 + 8 * i, rows - 1);
        tokens[i] = row / p.ratio;
        ranges[i] = range_of(p, tokens[i]);
        ranges[i].y = min(ranges[i].y, end);
        queries[i] = p.q.at(group * p.ratio + row % p.ratio, tokens[i]);
    }
    if (starts_early) {
        for (u32 key = begin + threadIdx.x; FEW && COPIES && key < min(end, begin + 512); key += 32 * WARPS) {
            for (u32 at = 0; at < p.k_len; at += 64) prefetch(p.k.at(group, key, at));
            for (u32 at = 0; at < p.v_len; at += 64) prefetch(p.v.at(group, key, at));
        }
        await_inputs(p);
    }

    char* ring = dynamic_shared();
    auto fetch_tile = [&](u32 tile) {
        char* stage = ring + tile % STAGES * 2 * TILE_BYTES;
        if (begin + tile * KEYS < end) {
            fetch(stage, p.k, K_DTYPE, p.k_len, group, begin + tile * KEYS, end);
            fetch(stage + TILE_BYTES, p.v, V_DTYPE, p.v_len, group, begin + tile * KEYS, end);
        }
        commit_copies();
    };
    float2 pairs[LEN / 4];
    UNROLL for (u32 i = 0; i < LEN / 4; i++) {
        u32 at = i / 2 * 8 + column;
        pairs[i] = at < p.k_len ? *(const float2*)(queries[i % 2] + 4 * at) : float2{0, 0};
    }
    _Pragma("unroll 1") for (u32 tile = 0; tile + 1 < STAGES; tile++) fetch_tile(tile);
    u32 q[LEN / 4];
    UNROLL for (u32 i = 0; i < LEN / 4; i++) q[i] = to_pair<AS_BF16>(pairs[i].x, pairs[i].y);

    float top[2] = {-INF, -INF}, total[2] = {}, sums[LEN / 2] = {};
    for (u32 tile = 0; begin + tile * KEYS < end; tile++) {
        await_copies<(STAGES > 1 ? STAGES - 2 : 0)>();
        __syncthreads();
        fetch_tile(tile + STAGES - 1);
        if (STAGES == 1) await_copies<0>(), __syncthreads();
        const u32 skipped = FEW ? warp * OWN_KEYS : 0, first_key = begin + tile * KEYS + skipped;
        const char* k = ring + tile % STAGES * 2 * TILE_BYTES + skipped * PITCH;
        float scores[OWN_KEYS / 2] = {};
        UNROLL for (u32 at = 0; at < LEN; at += 32) {
            UNROLL for (u32 key = 0; key < OWN_KEYS; key += 8) {
                u32 b[4];
                load_matrices<false>(b, k + (key + lane % 8) * PITCH + 2 * at + lane / 8 * 16);
                mma<AS_BF16>(scores + key / 2, q + at / 4, b[0], b[1]);
                mma<AS_BF16>(scores + key / 2, q + at / 4 + 4, b[2], b[3]);
            }
        }
        float new_top[2] = {top[0], top[1]};
        UNROLL for (u32 i = 0; i < OWN_KEYS / 2; i++) {
            u32 row = i / 2 % 2, key = first_key + i / 4 * 8 + column + i % 2;
            bool seen = key >= ranges[row].x && key < ranges[row].y;
            float mask = ADJUSTS && seen && p.mask.present() ? p.mask.get(tokens[row], key) : 0;
            float score = ADJUSTS ? score_of(p, scores[i]) + mask : scores[i] * p.scale;
            scores[i] = seen && mask != -INF ? score : -INF;
            new_top[row] = fmaxf(new_top[row], scores[i]);
        }
        float base[2], kept[2];
        UNROLL for (int row = 0; row < 2; row++) {
            new_top[row] = fmaxf(new_top[row], __shfl_xor_sync(~0u, new_top[row], 1));
            new_top[row] = fmaxf(new_top[row], __shfl_xor_sync(~0u, new_top[row], 2));
            base[row] = new_top[row] == -INF ? 0 : new_top[row];
            kept[row] = quick_exp(top[row] - base[row]);
            top[row] = new_top[row], total[row] *= kept[row];
        }
        UNROLL for (u32 i = 0; i < LEN / 2; i++) sums[i] *= kept[i / 2 % 2];
        UNROLL for (u32 key = 0; key < OWN_KEYS; key += 16) {
            u32 weights[4];
            UNROLL for (int i = 0; i < 4; i++) {
                float a = quick_exp(scores[key / 2 + 2 * i] - base[i % 2]);
                float b = quick_exp(scores[key / 2 + 2 * i + 1] - base[i % 2]);
                total[i % 2] += a + b;
                weights[i] = to_pair<AS_BF16>(a, b);
            }
            UNROLL for (u32 at = 0; at < LEN; at += 16) {
                u32 b[4];
                load_matrices<true>(b, k + TILE_BYTES + (key + lane % 16) * PITCH + 2 * at + lane / 16 * 16);
                mma<AS_BF16>(sums + at / 2, weights, b[0], b[1]);
                mma<AS_BF16>(sums + at / 2 + 4, weights, b[2], b[3]);
            }
        }
    }

    // The sums pass through shared memory, so that a warp has whole rows.
    __syncthreads();
    float* shared = (float*)ring;
    UNROLL for (int row = 0; row < 2; row++) {
        float* to = shared + (16 * warp + lane / 4 + 8 * row) * SUMS_PITCH;
        UNROLL for (u32 at = 0; at < LEN; at += 8) {
            *(float2*)(to + at + column) = {sums[at / 2 + 2 * row], sums[at / 2 + 2 * row + 1]};
        }
        total[row] += __shfl_xor_sync(~0u, total[row], 1);
        total[row] += __shfl_xor_sync(~0u, total[row], 2);
        if (column == 0) to[LEN] = top[row], to[LEN + 1] = total[row];
    }
    __syncthreads();

    auto finish = [&](u32 row, Sums<N>& all) {
        u32 token = (first_row + row) / p.ratio, head = group * p.ratio + (first_row + row) % p.ratio;
        float probe = all.total;
        UNROLL for (u32 i = 0; i < N; i++) probe += 0 * all.values[i];
        if (__any_sync(~0u, probe != probe)) attend_again(p, token, head);
        else all.finish(p, token, head, 0);
    };
    auto partial = [&](u32 row, u32 split) {
        return (float*)p.partials + (((u64)blockIdx.x * ROWS + row) * gridDim.y + split) * SUMS_PITCH;
    };
    for (u32 row = warp; row < rows; row += WARPS) {
        const float* from = shared + row * SUMS_PITCH;
        Sums<N> all;
        all.top = from[LEN], all.total = from[LEN + 1];
        UNROLL for (u32 i = 0; i < N; i++) all.values[i] = from[32 * i + lane];
        UNROLL for (u32 other = 1; other < (FEW ? WARPS : 1); other++) {
            from += 16 * SUMS_PITCH;
            all.add(from[LEN], from[LEN + 1], [&](int i) { return from[32 * i + lane]; });
        }
        if (!FEW || splits == 1) {
            finish(row, all);
            continue;
        }
        float* to = partial(row, blockIdx.y);
        UNROLL for (u32 i = 0; i < N; i++) to[32 * i + lane] = all.values[i];
        if (lane == 0) to[LEN] = all.top, to[LEN + 1] = all.total;
    }
    if (!FEW || splits == 1 || !is_last_block((u32*)p.counters + blockIdx.x, splits)) return;
    // There are at most 32 splits: a lane weighs each.
    for (u32 row = warp; row < rows; row += WARPS) {
        const float* own = partial(row, min(lane, splits - 1));
        float own_top = __ldcg(own + LEN), own_total = __ldcg(own + LEN + 1);
        Sums<N> all;
        all.top = across_warp(own_top, Largest());
        float weight = lane < splits ? rebase(own_top, all.top) : 0;
        all.total = across_warp(own_total * weight, Sum());
        for (u32 first = 0; first < splits; first += 8) {
            float values[8][N];
            UNROLL for (u32 i = 0; i < 8 * N; i++) {
                values[i / N][i % N] = __ldcg(partial(row, min(first + i / N, splits - 1)) + i % N * 32 + lane);
            }
            UNROLL for (u32 split = 0; split < 8; split++) {
                float factor = __shfl_sync(~0u, weight, first + split);
                UNROLL for (u32 i = 0; i < N; i++) all.values[i] += factor * values[split][i];
            }
        }
        finish(row, all);
    }
}
