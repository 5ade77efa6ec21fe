// The gradients of attention in f32. A warp holds a row in registers, EACH values a lane, and passes the
// rows that it meets: a query its keys, for dq; or, if it HOLDS_KEYS, a key its queries, for dk and
// dv. Each weight is computed anew from `lse`, so nothing of size T × S is stored.
#include "flash_attn/range.cuh"

#define EACH_VALUE(i, column) UNROLL for (u32 i = 0, column = threadIdx.x % 32; i < EACH; i++, column += 32)

struct Pair {
    const Params& p;
    float grad[EACH], q[EACH], k[EACH], v[EACH], lse, delta;

    DEVICE void load_query(u32 token, u32 head) {
        EACH_VALUE(i, column) {
            grad[i] = column < p.width ? p.grad.get(token, head, column) : 0;
            q[i] = column < p.depth ? p.q.get(head, token, column) : 0;
        }
        lse = *(const float*)p.lse.at(token, head), delta = *(const float*)p.delta.at(token, head);
    }
    DEVICE void load_key(u32 key, u32 group) {
        EACH_VALUE(i, column) {
            k[i] = column < p.depth ? p.k.get(group, key, column) : 0;
            v[i] = column < p.width ? p.v.get(group, key, column) : 0;
        }
    }
    // The key's weight for the query, and the gradient of their dot product.
    DEVICE float2 weight_and_slope(float mask) const {
        float score = 0, pull = 0, slope = p.scale;
        EACH_VALUE(i, column) score += q[i] * k[i], pull += grad[i] * v[i];
        score = p.scale * across_warp(score, Sum());
        if (p.softcap != 0) {
            float squashed = tanhf(score / p.softcap);
            score = p.softcap * squashed, slope *= 1 - squashed * squashed;
        }
        float weight = expf(score + mask - lse);
        return {weight, slope * weight * (across_warp(pull, Sum()) - delta)};
    }
};

DEVICE void run(const Params& p) {
    await_inputs(p);
    const u64 row = thread_number() / 32;
    u64 own = row;
    const u32 own_head = peel(own, HOLDS_KEYS ? p.groups : p.heads), sharers = p.heads / p.groups;
    if (own >= (HOLDS_KEYS ? p.keys : p.tokens)) return;
    auto mask_of = [&](u32 token, u32 key) { return p.mask.present() ? p.mask.get(token, key) : 0; };
    Pair pair = {p};
    float dq_or_dk[EACH] = {}, dv[EACH] = {};
    if (HOLDS_KEYS) {
        pair.load_key(own, own_head);
        for (u32 token = 0; token < p.tokens; token++) {
            uint2 range = range_of(p, token);
            float mask = mask_of(token, own);
            if (own < range.x || own >= range.y || mask == -INF) continue;
            for (u32 head = own_head * sharers; head < (own_head + 1) * sharers; head++) {
                pair.load_query(token, head);
                float2 factors = pair.weight_and_slope(mask);
                EACH_VALUE(i, column) dv[i] += factors.x * pair.grad[i], dq_or_dk[i] += factors.y * pair.q[i];
            }
        }
    } else {
        pair.load_query(own, own_head);
        uint2 range = range_of(p, own);
        for (u32 key = range.x; key < range.y; key++) {
            float mask = mask_of(own, key);
            if (mask == -INF) continue;
            pair.load_key(key, own_head / sharers);
            float slope = pair.weight_and_slope(mask).y;
            EACH_VALUE(i, column) dq_or_dk[i] += slope * pair.k[i];
        }
    }
    EACH_VALUE(i, column) {
        if (column < p.depth) ((float*)p.dq_or_dk)[row * p.depth + column] = dq_or_dk[i];
        if (HOLDS_KEYS && column < p.width) ((float*)p.dv)[row * p.width + column] = dv[i];
    }
}
