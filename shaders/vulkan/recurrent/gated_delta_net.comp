// The gated delta rule. The columns of a head's state are independent. Each stays in the registers
// of SHARDS neighbouring lanes while the tokens go by, its rows dealt out four at a time:
//
//     | shard 0 | shard 1 | ... | shard 0 | shard 1 | ...
//     |<------ quad 0 -------->|<------ quad 1 ------
#version 460
#extension GL_GOOGLE_include_directive : require
#include "quads.glsl"
#include "math.glsl"

layout(constant_id = 0) const uint SHARDS = 8;
layout(constant_id = 1) const uint QUADS = 4;
layout(constant_id = 2) const bool ALIGNED = false;  // the rows of q and of k
layout(constant_id = 3) const uint Q = F32;
layout(constant_id = 4) const uint K = F32;
layout(constant_id = 5) const uint OTHERS = F32;  // v, g and beta; or ANY

struct Input { uint64_t address, token_stride, head_stride; uint stride, dtype; };
struct Indices { uint64_t address; uint stride, dtype; };

PARAMS {
    Input q, k, v, g, beta;
    Indices slots, lengths;
    uint64_t state, y, slot_count;
    uint run_len, heads, width, v_width;
    uint first_token, end_token;  // of each run, for this dispatch
    float scale;
} p;

uint shard, column, head;

// Each token is loaded a step ahead: the steps depend on each other, and the loads do not.
vec4 next_q[QUADS], next_k[QUADS];
float next_v, next_g, next_beta;

uint first_row(uint quad) { return 4 * (quad * SHARDS + shard); }

Row row_in(Input tensor, uint64_t token) {
    uint64_t offset = token * tensor.token_stride + head * tensor.head_stride;
    return Row(tensor.address + offset, tensor.stride);
}

// Zeros past the width, so that those rows of the state add nothing.
vec4 load_shard(uint dtype, Row row, uint quad) {
    uint index = first_row(quad);
    if (index >= p.width) return vec4(0);
    vec4 values = load_quad(dtype, ALIGNED, row, index, p.width);
    return ALIGNED ? values : mix(vec4(0), values, quad_before(index, p.width));
}

void load_next(uint64_t index) {
    [[unroll]] for (uint quad = 0; quad < QUADS; quad++) {
        next_q[quad] = load_shard(Q, row_in(p.q, index), quad);
        next_k[quad] = load_shard(K, row_in(p.k, index), quad);
    }
    next_v = load_float(EITHER(OTHERS, p.v.dtype), address_in(row_in(p.v, index), column));
    next_g = load_float(EITHER(OTHERS, p.g.dtype), row_in(p.g, index).start);
    next_beta = load_float(EITHER(OTHERS, p.beta.dtype), row_in(p.beta, index).start);
}

float column_dot(vec4 state[QUADS], vec4 vector[QUADS]) {
    vec4 products = vec4(0);
    [[unroll]] for (uint quad = 0; quad < QUADS; quad++) products += state[quad] * vector[quad];
    float sum = sum_of(products);
    [[unroll]] for (uint lane = 1; lane < SHARDS; lane *= 2) sum += subgroupShuffleXor(sum, lane);
    return sum;
}

int64_t load_index(Indices indices, uint run, uint if_absent) {
    if (indices.address == 0) return int64_t(if_absent);
    return load_int(indices.dtype, indices.address + uint64_t(run) * indices.stride);
}

// The slot of a run, and how many of its tokens count.
uint find_run(uint run, out uint64_t slot) {
    int64_t id = load_index(p.slots, run, 0), count = load_index(p.lengths, run, p.run_len);
    slot = uint64_t(id);
    bool is_bad = (slot >= p.slot_count && id != -1) || uint64_t(count) > p.run_len;
    if (is_bad) report_bad_index();
    return is_bad || id == -1 ? 0 : uint(count);
}

void main() {
    // A workgroup keeps to one head of one run. Lanes past its last column repeat that one.
    const uint COLUMNS = THREADS / SHARDS;
    uint groups_per_head = ceil_div(p.v_width, COLUMNS);
    uint run = group_id() / groups_per_head / p.heads;
    uint own_column = group_id() % groups_per_head * COLUMNS + thread_id() / SHARDS;
    bool writes = own_column < p.v_width;
    head = group_id() / groups_per_head % p.heads;
    column = min(own_column, p.v_width - 1);
    shard = thread_id() % SHARDS;

    uint64_t slot, run_start = uint64_t(run) * p.run_len;
    uint end = clamp(find_run(run, slot), p.first_token, p.end_token);
    uint64_t y = p.y + 4 * ((run_start * p.heads + head) * p.v_width + column);
    uint64_t y_stride = 4ul * p.heads * p.v_width;
    for (uint t = end + shard; writes && t < p.end_token; t += SHARDS) {
        F32s(y + t * y_stride).at[0] = 0;
    }
    if (end == p.first_token) return;

    uint64_t head_start = (slot * p.heads + head) * p.width * p.v_width;
    Row memory = Row(p.state + 4 * (head_start + column), 4 * p.v_width);
    vec4 state[QUADS];
    [[unroll]] for (uint i = 0; i < 4 * QUADS; i++) {
        uint row = first_row(i / 4) + i % 4;
        state[i / 4][i % 4] = writes && row < p.width ? F32s(address_in(memory, row)).at[0] : 0.0;
    }

    load_next(run_start + p.first_token);
    for (uint t = p.first_token; t < end; t++) {
        vec4 q[QUADS], k[QUADS];
        [[unroll]] for (uint quad = 0; quad < QUADS; quad++) {
            q[quad] = next_q[quad];
            k[quad] = next_k[quad];
        }
        float v = next_v, decay = exp_of(next_g), beta = next_beta;
        load_next(run_start + min(t + 1, end - 1));
        float change = beta * (v - decay * column_dot(state, k));
        [[unroll]] for (uint quad = 0; quad < QUADS; quad++) {
            state[quad] = state[quad] * decay + k[quad] * change;
        }
        float result = column_dot(state, q) * p.scale;
        if (writes && shard == 0) F32s(y + t * y_stride).at[0] = result;
    }

    [[unroll]] for (uint i = 0; i < 4 * QUADS; i++) {
        uint row = first_row(i / 4) + i % 4;
        if (writes && row < p.width) F32s(address_in(memory, row)).at[0] = state[i / 4][i % 4];
    }
}
