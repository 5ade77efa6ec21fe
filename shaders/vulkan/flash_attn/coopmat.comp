// flash_attn on VK_KHR_cooperative_matrix, with operands rounded to f16 and sums in f32.
//
// The workgroup stages KEYS keys and values at a time, while the next are on their way into
// registers. Each subgroup has SIDE queries. Their scores pass through shared memory, where LANES
// threads to a query turn them into weights.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "flash_attn/block.glsl"

layout(constant_id = 9) const uint SIDE = 16;  // of every matrix

#define Left coopmat<float16_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseAccumulator>
#define ROW_MAJOR gl_CooperativeMatrixLayoutRowMajor
#define COLUMN_MAJOR gl_CooperativeMatrixLayoutColumnMajor

const uint LANES = SUBGROUP_SIZE / SIDE, OWN_KEYS = KEYS / LANES;
// Rows are in runs of 16 bytes. Odd pitches spread them over the banks.
const uint K_RUNS = QK_LEN / 8, K_PITCH = K_RUNS + 1, V_RUNS = V_LEN / 8, V_PITCH = V_RUNS + 1;
const uint SCORE_PITCH = KEYS / 4 + 1, WEIGHT_PITCH = KEYS / 8 + 1;
const uint K_FETCHES = (KEYS * K_RUNS + THREADS - 1) / THREADS;
const uint V_FETCHES = (KEYS * V_RUNS + THREADS - 1) / THREADS;

shared uvec4 keys[KEYS * K_PITCH];  // at first the queries, KEYS of them at a time
shared uvec4 values[KEYS * V_PITCH];
shared uvec4 scores[ROWS * SCORE_PITCH];  // at last the results
shared uvec4 weights[ROWS * WEIGHT_PITCH];
shared float factors[ROWS];

uvec4 next_keys[K_FETCHES], next_values[V_FETCHES];
Left q[QK_LEN / SIDE];
Sums results[V_LEN / SIDE];

void load_queries() {
    for (uint first = 0; first < ROWS; first += KEYS) {
        [[unroll]] for (uint i = 0; i < K_FETCHES; i++) {
            uint item = i * THREADS + thread_id(), row = item / K_RUNS;
            if (row >= KEYS) continue;
            uint index = item % K_RUNS * 8;
            mat2x4 eight = index < p.qk_len ? load_floats(q_row(queries[first + row]), index) : mat2x4(0);
            if (largest_magnitude(eight) > floatBitsToUint(LARGEST_F16)) is_suspect = true;
            keys[row * K_PITCH + item % K_RUNS] = to_halves(eight);
        }
        barrier();
        uint own = gl_SubgroupID * SIDE - first;
        [[unroll]] for (uint i = 0; i < QK_LEN / SIDE; i++) {
            if (own < KEYS) coopMatLoad(q[i], keys, own * K_PITCH + i * SIDE / 8, K_PITCH, ROW_MAJOR);
        }
        barrier();
    }
}

// Keys that no query sees are zeros, whatever the cache holds there.
void fetch(uint first) {
    uint count = min(any_end - first, KEYS);
    [[unroll]] for (uint i = 0; i < K_FETCHES; i++) {
        uint item = i * THREADS + thread_id(), key = item / K_RUNS;
        Row row = k_row(key_head, first + key);
        uint index = item % K_RUNS * 8;
        next_keys[i] = key < count && index < row.len ? U32x4s(row.start + 2 * index).at[0] : uvec4(0);
    }
    [[unroll]] for (uint i = 0; i < V_FETCHES; i++) {
        uint item = i * THREADS + thread_id(), key = item / V_RUNS;
        Row row = v_row(key_head, first + key);
        uint index = item % V_RUNS * 8;
        next_values[i] = key < count && index < row.len ? U32x4s(row.start + 2 * index).at[0] : uvec4(0);
    }
}

void stash() {
    [[unroll]] for (uint i = 0; i < K_FETCHES; i++) {
        uint item = i * THREADS + thread_id();
        if (item < KEYS * K_RUNS) keys[item / K_RUNS * K_PITCH + item % K_RUNS] = next_keys[i];
    }
    [[unroll]] for (uint i = 0; i < V_FETCHES; i++) {
        uint item = i * THREADS + thread_id();
        if (item < KEYS * V_RUNS) values[item / V_RUNS * V_PITCH + item % V_RUNS] = next_values[i];
    }
}

// Multiplies each query's results by the `factor` of its first lane.
void scale_results(float factor) {
    if (thread_id() % LANES == 0) factors[thread_id() / LANES] = factor;
    subgroupBarrier();
    Sums spread;
    coopMatLoad(spread, factors, gl_SubgroupID * SIDE, 0, COLUMN_MAJOR);
    [[unroll]] for (uint i = 0; i < V_LEN / SIDE; i++) results[i] *= spread;
}

// Takes in the staged keys, from `first` on. `weight` is this lane's part of the query's.
void attend(Query query, uint first, inout float top, inout float weight) {
    uint row = thread_id() / LANES, first_row = gl_SubgroupID * SIDE, own_first = thread_id() % LANES * OWN_KEYS;
    float biases[OWN_KEYS];
    [[unroll]] for (uint i = 0; i < OWN_KEYS; i++) biases[i] = 0;
    uint marks = marks_from(first);
    if (!all_see(first, marks)) {
        bool sees_any = false;
        [[unroll]] for (uint i = 0; i < OWN_KEYS; i++) {
            biases[i] = key_bias(query, first + own_first + i, marks);
            sees_any = sees_any || biases[i] != -INFINITY;
        }
        if (!JOINS_SUBGROUP_BARRIERS && !subgroupAny(sees_any)) return;
    }

    [[unroll]] for (uint key = 0; key < KEYS; key += SIDE) {
        Sums products = Sums(0);
        [[unroll]] for (uint i = 0; i < QK_LEN / SIDE; i++) {
            Right k;
            coopMatLoad(k, keys, key * K_PITCH + i * SIDE / 8, K_PITCH, COLUMN_MAJOR);
            products = coopMatMulAdd(q[i], k, products);
        }
        coopMatStore(products, scores, first_row * SCORE_PITCH + key / 4, SCORE_PITCH, ROW_MAJOR);
    }
    subgroupBarrier();

    vec4 own[OWN_KEYS / 4];
    [[unroll]] for (uint i = 0; i < OWN_KEYS / 4; i++) own[i] = p.scale * uintBitsToFloat(scores[row * SCORE_PITCH + own_first / 4 + i]);
    if (caps_scores()) {
        [[unroll]] for (uint i = 0; i < OWN_KEYS; i++) own[i / 4][i % 4] = capped(own[i / 4][i % 4]);
    }
    float higher = top;
    [[unroll]] for (uint i = 0; i < OWN_KEYS; i++) {
        own[i / 4][i % 4] += biases[i];
        higher = max(higher, own[i / 4][i % 4]);
    }
    [[unroll]] for (uint lane = 1; lane < LANES; lane *= 2) higher = max(higher, subgroupShuffleXor(higher, lane));
    float shrink = exp(top - higher);
    top = higher;
    weight *= shrink;
    [[unroll]] for (uint i = 0; i < OWN_KEYS / 8; i++) {
        mat2x4 eight = mat2x4(exp(own[2 * i] - top), exp(own[2 * i + 1] - top));
        weight = add_dot(weight, eight[0] + eight[1], vec4(1));
        weights[row * WEIGHT_PITCH + own_first / 8 + i] = to_halves(eight);
    }
    scale_results(shrink);

    [[unroll]] for (uint key = 0; key < KEYS; key += SIDE) {
        Left shares;
        coopMatLoad(shares, weights, first_row * WEIGHT_PITCH + key / 8, WEIGHT_PITCH, ROW_MAJOR);
        [[unroll]] for (uint i = 0; i < V_LEN / SIDE; i++) {
            Right v;
            coopMatLoad(v, values, key * V_PITCH + i * SIDE / 8, V_PITCH, ROW_MAJOR);
            results[i] = coopMatMulAdd(shares, v, results[i]);
        }
    }
}

void main() {
    start_block();
    uint first = next_shown(any_first);
    if (first < any_end) fetch(first);
    load_queries();
    uint row = thread_id() / LANES, lane = thread_id() % LANES;
    Query query = queries[row];
    float top = LOWEST, weight = 0;
    [[unroll]] for (uint i = 0; i < V_LEN / SIDE; i++) results[i] = Sums(0);
    [[dont_unroll]] while (first < any_end) {
        stash();
        barrier();
        uint next = next_shown(first + KEYS);
        if (next < any_end) fetch(next);
        attend(query, first, top, weight);
        barrier();
        first = next;
    }

    [[unroll]] for (uint other = 1; other < LANES; other *= 2) weight += subgroupShuffleXor(weight, other);
    float factor = finish_softmax(query, top, weight, query.exists && lane == 0);
    [[unroll]] for (uint i = 0; i < V_LEN / SIDE; i++) {
        coopMatStore(results[i], scores, gl_SubgroupID * SIDE * SCORE_PITCH, SCORE_PITCH, ROW_MAJOR);
        subgroupBarrier();
        [[unroll]] for (uint part = 0; part < SIDE / 4; part += LANES) {
            vec4 four = uintBitsToFloat(scores[row * SCORE_PITCH + part + lane]) * factor;
            if (!is_finite(four.x + four.y + four.z + four.w)) is_suspect = true;
            if (query.exists) store_results(query, i * SIDE + 4 * (part + lane), four);
        }
        subgroupBarrier();
    }
    finish_block();
}
