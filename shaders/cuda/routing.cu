// Chooses each token's experts, and their shares. A warp takes a token, and a lane holds the scores
// of PER_LANE experts.
#include "math.cuh"

enum : u32 { NOTHING, SOFT_MAX, SIGMOID, DIVISION };

// The softmax of values that are spread over the warp; those that are −∞ count for nothing.
template <int N> DEVICE void soft_max(float (&values)[N]) {
    float top = -INF, total = 0;
    UNROLL for (int i = 0; i < N; i++) top = larger(top, values[i]);
    top = across_warp(top, Largest());
    UNROLL for (int i = 0; i < N; i++) total += values[i] = expf(values[i] - top);
    float share = 1 / across_warp(total, Sum());
    UNROLL for (int i = 0; i < N; i++) values[i] = top == -INF ? 0 : values[i] * share;
}

DEVICE void run(const Params& p) {
    await_inputs(p);
    const u64 token = thread_number() / 32;
    const u32 lane = threadIdx.x % 32;
    if (token >= p.tokens) return;
    float scores[PER_LANE];
    u64 keys[PER_LANE];
    UNROLL for (u32 i = 0; i < PER_LANE; i++) {
        u32 expert = 32 * i + lane;
        scores[i] = expert < p.experts ? ((const float*)p.logits)[token * p.experts + expert] : -INF;
    }
    if (p.scoring == SOFT_MAX) soft_max(scores);
    UNROLL for (u32 i = 0; i < PER_LANE; i++) {
        u32 expert = 32 * i + lane;
        if (p.scoring == SIGMOID) scores[i] = sigmoid(scores[i]);
        float bias = p.bias && expert < p.experts ? ((const float*)p.bias)[expert] : 0;
        keys[i] = expert < p.experts ? sort_key(scores[i] + bias, expert, true) : ~0ull;
    }

    // Lane c ends with choice c.
    u32 id = 0;
    for (u32 choice = 0; choice < p.used; choice++) {
        u64 best = keys[0];
        UNROLL for (u32 i = 1; i < PER_LANE; i++) best = min(best, keys[i]);
        u32 rank = least_in_warp(best >> 32), expert = least_in_warp(best >> 32 == rank ? (u32)best : ~0u);
        UNROLL for (u32 i = 0; i < PER_LANE; i++) keys[i] = 32 * i + lane == expert ? ~0ull : keys[i];
        if (lane == choice) id = expert;
    }
    float share[1] = {p.sharing == SOFT_MAX ? -INF : 0};
    UNROLL for (u32 i = 0; i < PER_LANE; i++) {
        float score = __shfl_sync(~0u, scores[i], id % 32);
        if (lane < p.used && id / 32 == i) share[0] = score;
    }
    if (p.sharing == SOFT_MAX) soft_max(share);
    if (p.sharing == DIVISION) share[0] /= larger(across_warp(share[0], Sum()), p.least_total);
    if (lane >= p.used) return;
    ((u32*)p.ids)[token * p.used + lane] = id;
    ((float*)p.shares)[token * p.used + lane] = share[0] * p.factor;
}
