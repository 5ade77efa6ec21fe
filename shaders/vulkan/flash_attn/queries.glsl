// What the tiers of flash_attn share: the parameters, and what each query sees.
//
// The queries of one key head are numbered token * RATIO + (head within the group), so that
// neighbours share their keys. A workgroup takes a block of ROWS of them.
#include "math.glsl"
#include "operand.glsl"

layout(constant_id = 0) const uint Q_TYPE = F32;
layout(constant_id = 1) const uint Q_ACCESS = VECTORS;
layout(constant_id = 2) const uint K_TYPE = F16;
layout(constant_id = 3) const uint K_ACCESS = VECTORS;
layout(constant_id = 4) const uint V_TYPE = F16;
layout(constant_id = 5) const uint V_ACCESS = VECTORS;
layout(constant_id = 6) const uint MASK_TYPE = ABSENT;
layout(constant_id = 7) const uint RANGE_TYPE = ABSENT;
layout(constant_id = 8) const uint ROWS = 4;
layout(constant_id = 9) const uint SINK_TYPE = ABSENT;
layout(constant_id = 10) const uint RATIO = 1;  // query heads for each key head
layout(constant_id = 11) const bool CAPS_SCORES = false;

// A tensor of three axes, with its strides in bytes.
struct Heads { uint64_t start, head_pitch; uint row_pitch, step; };

PARAMS {
    Heads q, k, v;
    uint64_t mask, ranges, sinks, results, lse;
    uint64_t suspects;  // a word for each block of a matrix tier: see block.glsl
    uint64_t partials, arrivals;
    uint mask_pitch, mask_step, range_pitch, range_step, sink_step;
    uint tokens, heads, keys, qk_len, v_len, splits, suspect_rows;
    float scale, softcap;
} p;

// The running maximum of no scores. It is finite, so that differences with it are never NaN.
const float LOWEST = -3.4028234664e38;

struct Query {
    bool exists;
    uint token, head;
    uint first_key, end_key;  // equal if it sees none
};

// The query, less its range.
Query place_of(uint key_head, uint index) {
    uint count = p.tokens * RATIO, last = min(index, count - 1);
    return Query(index < count, last / RATIO, key_head * RATIO + last % RATIO, 0, p.keys);
}

Query query_of(uint key_head, uint index) {
    Query query = place_of(key_head, index);
    if (RANGE_TYPE != ABSENT) {
        uint64_t range = p.ranges + uint64_t(query.token) * p.range_pitch;
        u64vec2 ends = u64vec2(load_int(RANGE_TYPE, range), load_int(RANGE_TYPE, range + p.range_step));
        if (max(ends.x, ends.y) > p.keys) {
            report_bad_index();
            ends = u64vec2(0);
        }
        query.first_key = uint(ends.x);
        query.end_key = uint(max(ends.x, ends.y));
    }
    return query;
}

Row head_row(Heads tensor, uint dtype, uint access, uint head, uint row, uint len) {
    return row_of(dtype, access, tensor.start + head * tensor.head_pitch, tensor.row_pitch, row, len, tensor.step);
}

Row q_row(Query query) { return head_row(p.q, Q_TYPE, Q_ACCESS, query.head, query.token, p.qk_len); }
Row k_row(uint key_head, uint key) { return head_row(p.k, K_TYPE, K_ACCESS, key_head, key, p.qk_len); }
Row v_row(uint key_head, uint key) { return head_row(p.v, V_TYPE, V_ACCESS, key_head, key, p.v_len); }

// What is added to the query's score for `key`: minus infinity if it is hidden.
float key_bias(Query query, uint key) {
    if (key - query.first_key >= query.end_key - query.first_key) return -INFINITY;
    if (MASK_TYPE == ABSENT) return 0;
    return load_float(MASK_TYPE, p.mask + uint64_t(query.token) * p.mask_pitch + uint64_t(key) * p.mask_step);
}

float capped(float score) { return p.softcap * tanh_of(score / p.softcap); }

// Takes the sink into a query's finished softmax, whose weights are exp(score - top) and add up to
// `weight`. Returns the factor for its weighted values, and stores the log-sum-exp if asked to.
float finish_softmax(Query query, float top, float weight, bool stores_lse) {
    float factor = 1;
    if (SINK_TYPE != ABSENT) {
        float sink = load_float(SINK_TYPE, p.sinks + uint64_t(query.head) * p.sink_step);
        float higher = max(top, sink);
        factor = exp(top - higher);
        weight = weight * factor + exp(sink - higher);
        top = higher;
    }
    if (stores_lse && p.lse != 0) {
        F32s(p.lse).at[query.token * p.heads + query.head] = weight == 0 ? -INFINITY : top + log(weight);
    }
    return weight == 0 ? 0 : factor / weight;
}

// Stores the query's results from `index` on.
void store_results(Query query, uint index, vec4 values) {
    uint64_t target = p.results + 4 * (uint64_t(query.token * p.heads + query.head) * p.v_len + index);
    if (V_ACCESS == VECTORS || !is_float(V_TYPE)) {
        if (index < p.v_len) F32x4s(target).at[0] = values;
        return;
    }
    [[unroll]] for (uint i = 0; i < 4; i++) {
        if (index + i < p.v_len) F32s(target).at[i] = values[i];
    }
}
