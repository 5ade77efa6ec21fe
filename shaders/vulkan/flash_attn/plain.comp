// flash_attn in f32 arithmetic, for any dtypes: the plain tier, and every tier's decode step.
//
//                 LANES
//              +--+--+--+--+     A team of LANES threads holds the block's queries, eight values to a
//    team 0    |  key 0    |     lane at a time, and runs a softmax of its own over every TEAMS-th
//    team 1    |  key 1    |     key. The loop has no barrier, and loads K and V together. At the
//    team 0    |  key 2    |     end the teams merge, within subgroups and then across them.
//
// Where blocks are few, their keys are split among workgroups. The ranges decide how many take
// part; the last of those to finish merges their partial results, which saves a dispatch.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "flash_attn/queries.glsl"

layout(constant_id = 6) const uint LANES = 16;
layout(constant_id = 7) const uint RUNS = 1;  // of eight values, for each lane
layout(constant_id = 8) const uint UNROLL = 4;
layout(constant_id = 9) const uint SPLIT_KEYS = 128;  // a split's keys are a multiple of this
layout(constant_id = 10) const bool MAY_SPLIT = true;

const uint TEAMS = THREADS / LANES;
const uint FOURS = 2 * RUNS * LANES;  // in a row of results

layout(buffer_reference, scalar, buffer_reference_align = 16) coherent buffer Partials { vec4 at[]; };

// A softmax over some of the keys: weights are exp(score - top), and add up to `weight`.
struct Softmax { float top, weight; vec4 values; };

shared vec4 subgroup_values[SUBGROUPS * ROWS * FOURS];
shared vec2 subgroup_weights[SUBGROUPS * ROWS];
shared bool is_last;

Query queries[ROWS];
mat2x4 q[ROWS * RUNS], values[ROWS * RUNS];
float tops[ROWS], weights[ROWS];

// Takes in a softmax whose top is at most `all.top`.
void merge(inout Softmax all, vec2 top_and_weight, vec4 more) {
    float share = exp(top_and_weight.x - all.top);
    all.weight = fma(top_and_weight.y, share, all.weight);
    all.values = fma(more, vec4(share), all.values);
}

// Where this lane's run of a row starts.
uint run_start(uint run) { return 8 * (run * LANES + thread_id() % LANES); }

// Takes in this team's UNROLL keys from `first` on.
void attend(uint key_head, uint wide_block, uint first, uint end) {
    float scores[UNROLL * ROWS];
    bool sees_any = false;
    [[unroll]] for (uint i = 0; i < UNROLL; i++) {
        uint key = first + i * TEAMS, marks = marks_of(wide_block, min(key, end - 1));
        [[unroll]] for (uint row = 0; row < ROWS; row++) {
            scores[i * ROWS + row] = key < end ? key_bias(queries[row], key, marks) : -INFINITY;
            sees_any = sees_any || scores[i * ROWS + row] != -INFINITY;
        }
    }
    if (has_mask() && !subgroupAny(sees_any)) return;

    Eight k[UNROLL * RUNS], v[UNROLL * RUNS];
    [[unroll]] for (uint i = 0; i < UNROLL * RUNS; i++) {
        Row row = k_row(key_head, min(first + i / RUNS * TEAMS, end - 1));
        uint index = run_start(i % RUNS);
        k[i] = index < row.len ? FETCH_EIGHT(K_TYPE, K_ACCESS, row, index) : ZEROS;
    }
    [[unroll]] for (uint i = 0; i < UNROLL * RUNS; i++) {
        Row row = v_row(key_head, min(first + i / RUNS * TEAMS, end - 1));
        uint index = run_start(i % RUNS);
        v[i] = index < row.len ? FETCH_EIGHT(V_TYPE, V_ACCESS, row, index) : ZEROS;
    }

    float products[UNROLL * ROWS];
    [[unroll]] for (uint i = 0; i < UNROLL * ROWS; i++) {
        float product = 0;
        [[unroll]] for (uint run = 0; run < RUNS; run++) {
            mat2x4 key = widen(FORM(K_TYPE, K_ACCESS, p.k.form), k[i / ROWS * RUNS + run]);
            product = add_dot(product, q[i % ROWS * RUNS + run], key);
        }
        [[unroll]] for (uint lane = 1; lane < LANES; lane *= 2) product += subgroupShuffleXor(product, lane);
        products[i] = product * p.scale;
    }
    if (caps_scores()) {
        [[unroll]] for (uint i = 0; i < UNROLL * ROWS; i++) products[i] = capped(products[i]);
    }

    [[unroll]] for (uint row = 0; row < ROWS; row++) {
        float top = tops[row];
        [[unroll]] for (uint i = row; i < UNROLL * ROWS; i += ROWS) {
            if (scores[i] != -INFINITY) top = max(top, scores[i] + products[i]);
        }
        float shrink = exp(tops[row] - top);
        tops[row] = top;
        weights[row] *= shrink;
        [[unroll]] for (uint run = 0; run < RUNS; run++) values[row * RUNS + run] *= shrink;
        [[unroll]] for (uint i = row; i < UNROLL * ROWS; i += ROWS) {
            if (scores[i] == -INFINITY) continue;  // a weight of zero would not hide a NaN
            float weight = exp(scores[i] + products[i] - top);
            weights[row] += weight;
            [[unroll]] for (uint run = 0; run < RUNS; run++) {
                mat2x4 value = widen(FORM(V_TYPE, V_ACCESS, p.v.form), v[i / ROWS * RUNS + run]), sum = values[row * RUNS + run];
                values[row * RUNS + run] = mat2x4(fma(value[0], vec4(weight), sum[0]), fma(value[1], vec4(weight), sum[1]));
            }
        }
    }
}

// Merges the teams of each subgroup, into shared memory.
void share_results() {
    [[unroll]] for (uint row = 0; row < ROWS; row++) {
        float top = tops[row];
        [[unroll]] for (uint lane = LANES; lane < SUBGROUP_SIZE; lane *= 2) top = max(top, subgroupShuffleXor(top, lane));
        float shrink = exp(tops[row] - top), weight = weights[row] * shrink;
        [[unroll]] for (uint lane = LANES; lane < SUBGROUP_SIZE; lane *= 2) weight += subgroupShuffleXor(weight, lane);
        uint own = gl_SubgroupID * ROWS + row;
        if (gl_SubgroupInvocationID == 0) subgroup_weights[own] = vec2(top, weight);
        [[unroll]] for (uint i = 0; i < 2 * RUNS; i++) {
            vec4 four = values[row * RUNS + i / 2][i % 2] * shrink;
            [[unroll]] for (uint lane = LANES; lane < SUBGROUP_SIZE; lane *= 2) four += subgroupShuffleXor(four, lane);
            uint at = 2 * (i / 2 * LANES + gl_SubgroupInvocationID) + i % 2;
            if (gl_SubgroupInvocationID < LANES) subgroup_values[own * FOURS + at] = four;
        }
    }
    barrier();
}

void finish(uint key_head, uint index, uint four, Softmax all) {
    Query query = place_of(key_head, index);
    if (query.exists) store_results(query, 4 * four, all.values * finish_softmax(query, all.top, all.weight, four == 0));
}

void main() {
    uint blocks_per_head = ceil_div(p.tokens * p.ratio, ROWS), blocks = blocks_per_head * p.key_heads;
    uint block = group_id() % blocks, split = group_id() / blocks;
    uint key_head = block / blocks_per_head, first_query = block % blocks_per_head * ROWS;
    uint wide_block = first_query / p.wide_rows;
    if (p.suspects != 0) {
        uint wide_blocks = ceil_div(p.tokens * p.ratio, p.wide_rows);
        if (U32s(p.suspects).at[key_head * wide_blocks + wide_block] == 0) return;
    }

    uint first_key = p.keys, end_key = 0;
    [[unroll]] for (uint row = 0; row < ROWS; row++) {
        queries[row] = query_of(key_head, first_query + row);
        [[unroll]] for (uint run = 0; run < RUNS; run++) {
            q[row * RUNS + run] = run_start(run) < p.qk_len ? load_floats(q_row(queries[row]), run_start(run)) : mat2x4(0);
        }
        [[unroll]] for (uint run = 0; run < RUNS; run++) values[row * RUNS + run] = mat2x4(0);
        tops[row] = LOWEST;
        weights[row] = 0;
    }
    [[unroll]] for (uint row = 0; row < ROWS; row++) {
        bool sees = queries[row].first_key < queries[row].end_key;
        first_key = min(first_key, sees ? queries[row].first_key : p.keys);
        end_key = max(end_key, sees ? queries[row].end_key : 0);
    }
    uint rounds = max(ceil_div(end_key - min(first_key, end_key), SPLIT_KEYS), 1);
    uint rounds_per_split = MAY_SPLIT ? ceil_div(rounds, p.splits) : rounds;
    uint splits = MAY_SPLIT ? ceil_div(rounds, rounds_per_split) : 1;
    if (split >= splits) return;
    first_key += split * rounds_per_split * SPLIT_KEYS;
    end_key = min(end_key, first_key + rounds_per_split * SPLIT_KEYS);

    [[dont_unroll]] for (uint key = first_key; key < end_key; key += TEAMS * UNROLL) {
        attend(key_head, wide_block, key + thread_id() / LANES, end_key);
    }
    share_results();

    // A partial result is, for each row, its values and then (top, weight).
    const uint PARTIAL = ROWS * (FOURS + 1);
    Partials partials = Partials(p.partials + 16 * uint64_t(block) * p.splits * PARTIAL);
    [[dont_unroll]] for (uint item = thread_id(); item < ROWS * FOURS; item += THREADS) {
        uint row = item / FOURS, four = item % FOURS;
        Softmax all = Softmax(LOWEST, 0, vec4(0));
        [[unroll]] for (uint i = 0; i < SUBGROUPS; i++) all.top = max(all.top, subgroup_weights[i * ROWS + row].x);
        [[unroll]] for (uint i = 0; i < SUBGROUPS; i++) {
            merge(all, subgroup_weights[i * ROWS + row], subgroup_values[i * ROWS * FOURS + item]);
        }
        if (splits == 1) {
            finish(key_head, first_query + row, four, all);
        } else {
            partials.at[split * PARTIAL + item] = all.values;
            if (four == 0) partials.at[split * PARTIAL + ROWS * FOURS + row] = vec4(all.top, all.weight, 0, 0);
        }
    }
    if (splits == 1) return;

    memoryBarrierBuffer();
    barrier();
    if (thread_id() == 0) is_last = atomicAdd(U32s(p.arrivals).at[block], 1) == splits - 1;
    barrier();
    if (!is_last) return;
    memoryBarrierBuffer();
    if (thread_id() == 0) U32s(p.arrivals).at[block] = 0;
    [[dont_unroll]] for (uint item = thread_id(); item < ROWS * FOURS; item += THREADS) {
        const uint AT_ONCE = 8;
        Softmax all = Softmax(LOWEST, 0, vec4(0));
        [[dont_unroll]] for (uint first = 0; first < splits; first += AT_ONCE) {
            mat2x4 fetched[AT_ONCE];
            [[unroll]] for (uint i = 0; i < AT_ONCE; i++) {
                uint start = min(first + i, splits - 1) * PARTIAL;
                fetched[i] = mat2x4(partials.at[start + ROWS * FOURS + item / FOURS], partials.at[start + item]);
            }
            Softmax earlier = all;
            all = Softmax(earlier.top, 0, vec4(0));
            [[unroll]] for (uint i = 0; i < AT_ONCE; i++) all.top = max(all.top, fetched[i][0].x);
            merge(all, vec2(earlier.top, earlier.weight), earlier.values);
            [[unroll]] for (uint i = 0; i < AT_ONCE; i++) {
                if (first + i < splits) merge(all, fetched[i][0].xy, fetched[i][1]);
            }
        }
        finish(key_head, first_query + item / FOURS, item % FOURS, all);
    }
}
