// What the tiers of flash_attn share: the parameters, and what each query sees.
//
// The queries of one key head are numbered token * ratio + (head within the group), so that
// neighbours share their keys. A workgroup takes a block of ROWS of them.
#include "math.glsl"
#include "operand.glsl"

layout(constant_id = 0) const uint K_TYPE = F16;
layout(constant_id = 1) const uint K_ACCESS = VECTORS;
layout(constant_id = 2) const uint V_TYPE = F16;
layout(constant_id = 3) const uint V_ACCESS = VECTORS;
layout(constant_id = 4) const uint ROWS = 4;
// Queries are f32 vectors, and there is neither a mask nor a cap on the scores.
layout(constant_id = 5) const bool BARE = false;

// A tensor of three axes, with its strides in bytes.
struct Heads { uint64_t start, head_pitch; uint row_pitch, step, form, unused; };
// An optional input, with its strides in bytes.
struct Table { uint64_t start; uint row_pitch, step, dtype, unused; };

PARAMS {
    Heads q, k, v;
    Table mask, ranges, sinks;
    uint64_t results, lse;
    // These two are for wide blocks, of `wide_rows` queries: see block.glsl and marks.comp.
    uint64_t suspects, marks;
    uint64_t partials, arrivals;
    uint tokens, key_heads, ratio, keys, qk_len, v_len, splits, wide_rows;
    float scale, softcap;
} p;

bool has_mask() { return !BARE && p.mask.start != 0; }
bool caps_scores() { return !BARE && p.softcap != 0; }

// The running maximum of no scores. It is finite, so that differences with it are never NaN.
const float LOWEST = -3.4028234664e38;

struct Query {
    bool exists;
    uint token, head;
    uint first_key, end_key;  // equal if it sees none
};

// The query, less its range.
Query place_of(uint key_head, uint index) {
    uint count = p.tokens * p.ratio, last = min(index, count - 1);
    return Query(index < count, last / p.ratio, key_head * p.ratio + last % p.ratio, 0, p.keys);
}

uint64_t result_row(Query query) { return uint64_t(query.token * p.key_heads * p.ratio + query.head); }

Query query_of(uint key_head, uint index) {
    Query query = place_of(key_head, index);
    if (p.ranges.start == 0) return query;
    uint64_t first = p.ranges.start + uint64_t(query.token) * p.ranges.row_pitch, end = first + p.ranges.step;
    u64vec2 ends = p.ranges.dtype == I32 ? u64vec2(load_int(I32, first), load_int(I32, end))
                                         : u64vec2(load_int(I64, first), load_int(I64, end));
    if (max(ends.x, ends.y) > p.keys) {
        report_bad_index();
        ends = u64vec2(0);
    }
    query.first_key = uint(ends.x);
    query.end_key = uint(max(ends.x, ends.y));
    return query;
}

Row head_row(Heads tensor, uint dtype, uint access, uint head, uint row, uint len) {
    return row_of(FORM(dtype, access, tensor.form), tensor.start + head * tensor.head_pitch, tensor.row_pitch, row, len, tensor.step);
}

Row q_row(Query query) { return head_row(p.q, BARE ? F32 : ANY, VECTORS, query.head, query.token, p.qk_len); }
Row k_row(uint key_head, uint key) { return head_row(p.k, K_TYPE, K_ACCESS, key_head, key, p.qk_len); }
Row v_row(uint key_head, uint key) { return head_row(p.v, V_TYPE, V_ACCESS, key_head, key, p.v_len); }

// The marks of MARK_KEYS keys for a wide block say whether its mask has any value there that is not
// minus infinity, and any that is not zero.
const uint MARK_KEYS = 32, SHOWS = 1, BIASES = 2;

uint marks_of(uint wide_block, uint key) {
    if (!has_mask()) return SHOWS;
    return word_or(p.marks, uint64_t(wide_block) * ceil_div(p.keys, MARK_KEYS) + key / MARK_KEYS, SHOWS | BIASES);
}

float load_mask(uint token, uint key) {
    return load_float(p.mask.dtype, p.mask.start + uint64_t(token) * p.mask.row_pitch + uint64_t(key) * p.mask.step);
}

// What is added to the query's score for `key`, which has these marks: minus infinity if it is hidden.
float key_bias(Query query, uint key, uint marks) {
    if (key - query.first_key >= query.end_key - query.first_key) return -INFINITY;
    if (BARE || marks == SHOWS) return 0;
    return (marks & SHOWS) == 0 ? -INFINITY : load_mask(query.token, key);
}

float capped(float score) { return p.softcap * tanh_of(score / p.softcap); }

// Takes the sink into a query's finished softmax, whose weights are exp(score - top) and add up to
// `weight`. Returns the factor for its weighted values, and stores the log-sum-exp if asked to.
float finish_softmax(Query query, float top, float weight, bool stores_lse) {
    float factor = 1;
    if (p.sinks.start != 0) {
        float sink = load_float(p.sinks.dtype, p.sinks.start + uint64_t(query.head) * p.sinks.step);
        float higher = max(top, sink);
        factor = exp(top - higher);
        weight = weight * factor + exp(sink - higher);
        top = higher;
    }
    if (stores_lse && p.lse != 0) {
        F32s(p.lse + 4 * result_row(query)).at[0] = weight == 0 ? -INFINITY : top + log(weight);
    }
    return weight == 0 ? 0 : factor / weight;
}

// Stores the query's results from `index` on.
void store_results(Query query, uint index, vec4 values) {
    uint64_t target = p.results + 4 * (result_row(query) * p.v_len + index);
    if (p.v_len % 4 == 0) {
        if (index < p.v_len) F32x4s(target).at[0] = values;
        return;
    }
    [[unroll]] for (uint i = 0; i < 4; i++) {
        if (index + i < p.v_len) F32s(target).at[i] = values[i];
    }
}
