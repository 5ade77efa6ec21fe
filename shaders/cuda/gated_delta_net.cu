// The gated delta rule. SHARDS lanes keep one column of a head's state in their registers, OWN
// values each, for a whole run of tokens. A block takes neighbouring columns.
#include "common.cuh"

constexpr u32 WARP_COLUMNS = 32 / SHARDS;

DEVICE float across_column(float value) {
    UNROLL for (u32 step = WARP_COLUMNS; step < 32; step *= 2) value += __shfl_xor_sync(~0u, value, step);
    return value;
}

DEVICE void run(const Params& p) {
    await_inputs(p);
    const u32 block_columns = blockDim.x / SHARDS, shard = threadIdx.x % 32 / WARP_COLUMNS;
    u64 run = blockIdx.x;
    const u32 wanted = peel(run, max((p.v_len + block_columns - 1) / block_columns, 1u)) * block_columns
                       + threadIdx.x / 32 * WARP_COLUMNS + threadIdx.x % WARP_COLUMNS;
    const u32 head = peel(run, p.heads), column = min(wanted, p.v_len - 1);
    const i64 slot = p.slots.present() ? p.slots.integer(run) : 0;
    const u64 len = slot == -1 ? 0 : p.lengths.present() ? p.lengths.integer(run) : p.run_len;
    if ((slot != -1 && (u64)slot >= p.slot_count) || len > p.run_len) return report_bad_index(p);
    if (p.v_len == 0) return;

    const u64 first = run * p.run_len;
    auto put = [&](u64 token, float value) {
        if (shard == 0 && wanted == column) ((float*)p.out)[(token * p.heads + head) * p.v_len + column] = value;
    };
    for (u64 token = first + len; token < first + p.run_len; token++) put(token, 0);
    if (len == 0) return;

    struct Token { float q[OWN], k[OWN], v, g, beta; };
    auto read = [&](u64 token) {
        Token t;
        UNROLL for (u32 i = 0; i < OWN; i++) {
            u32 at = i * SHARDS + shard;
            t.q[i] = at < p.k_len ? load(Q_DTYPE, p.q.at(token, head, at)) : 0;
            t.k[i] = at < p.k_len ? load(K_DTYPE, p.k.at(token, head, at)) : 0;
        }
        t.v = p.v.get(token, head, column), t.g = p.g.get(token, head), t.beta = p.beta.get(token, head);
        return t;
    };
    float* state = (float*)p.state + (slot * p.heads + head) * p.k_len * p.v_len + column;
    float s[OWN];
    UNROLL for (u32 i = 0; i < OWN; i++) {
        s[i] = i * SHARDS + shard < p.k_len ? state[(u64)(i * SHARDS + shard) * p.v_len] : 0;
    }
    Token next = read(first);
    for (u64 token = first; token < first + len; token++) {
        const Token t = next;
        next = read(min(token + 1, first + len - 1));
        float decay = expf(t.g), recalled = 0, result = 0;
        UNROLL for (u32 i = 0; i < OWN; i++) s[i] *= decay, recalled += s[i] * t.k[i];
        float change = t.beta * (t.v - across_column(recalled));
        UNROLL for (u32 i = 0; i < OWN; i++) s[i] += t.k[i] * change, result += s[i] * t.q[i];
        put(token, across_column(result) * p.scale);
    }
    UNROLL for (u32 i = 0; i < OWN; i++) {
        if (wanted == column && i * SHARDS + shard < p.k_len) state[(u64)(i * SHARDS + shard) * p.v_len] = s[i];
    }
}
