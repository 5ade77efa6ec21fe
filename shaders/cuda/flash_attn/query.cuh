// One query's attention, by a warp, in f32, for any dtypes and strides.
#pragma once
#include "blocks.cuh"
#include "flash_attn/range.cuh"

DEVICE float score_of(const Params& p, float dot) {
    return p.softcap != 0 ? p.softcap * tanhf(dot * p.scale / p.softcap) : dot * p.scale;
}

// The factor that takes sums relative to the score `from` to the score `to`.
DEVICE float rebase(float from, float to) { return to == -INF ? 0 : expf(from - to); }

// Sums over some keys, relative to their top score. Lane l holds values l, l + 32, and so on.
template <int N> struct Sums {
    float top = -INF, total = 0, values[N] = {};

    template <class F> DEVICE void add(float other_top, float other_total, F other_value) {
        float both = larger(top, other_top), own = rebase(top, both), other = rebase(other_top, both);
        top = both, total = total * own + other_total * other;
        UNROLL for (int i = 0; i < N; i++) values[i] = values[i] * own + other_value(i) * other;
    }

    // Adds the sink, and writes the results from value `first` on.
    DEVICE void finish(const Params& p, u32 token, u32 head, u32 first) {
        if (p.sinks.present()) add(p.sinks.get(head), 1, [](int) { return 0.0f; });
        u64 row = (u64)token * p.heads + head;
        float share = total == 0 ? 0 : 1 / total;
        UNROLL for (int i = 0; i < N; i++) {
            u32 at = first + 32 * i + threadIdx.x % 32;
            if (at < p.v_len) ((float*)p.out)[row * p.v_len + at] = values[i] * share;
        }
        if (p.lse && threadIdx.x % 32 == 0) ((float*)p.lse)[row] = top + logf(total);
    }
};

// Adds every `stride`-th key of `keys`, for the values from `first` on.
template <int N>
DEVICE void attend(const Params& p, u32 k_dtype, u32 v_dtype, u32 token, u32 head, uint2 keys,
                   u32 stride, u32 first, Sums<N>& sums) {
    const u32 lane = threadIdx.x % 32, group = head / p.ratio;
    for (u32 key = keys.x; key < keys.y; key += stride) {
        float mask = p.mask.present() ? p.mask.get(token, key) : 0, dot = 0, values[N];
        if (mask == -INF) continue;
        UNROLL for (int i = 0; i < N; i++) {
            u32 at = first + 32 * i + lane;
            values[i] = at < p.v_len ? value_in_row(v_dtype, p.v.at(group, key), p.v.strides[2], at) : 0;
        }
        _Pragma("unroll 1") for (u32 at = lane; at < p.k_len; at += 32) {
            dot += p.q.get(head, token, at) * value_in_row(k_dtype, p.k.at(group, key), p.k.strides[2], at);
        }
        sums.add(score_of(p, across_warp(dot, Sum())) + mask, 1, [&](int i) { return values[i]; });
    }
}
