// Several elementwise ops on dense f32 matrices of one shape, and then perhaps the sums of the last one's
// result. FORMULA is statements that compute values from `v[0]` to `v[INPUTS − 1]`, and `put` those that
// are needed elsewhere. A thread takes BATCH runs of four values at a time, and loads all before it
// stores any.
//
// Blocks that share a sum leave `partials`, which the last of them adds up in order.
#include "functions.cuh"

enum : u32 { NO_SUMS, SUM_OF_ALL, SUMS_OF_ROWS, SUMS_OF_COLUMNS };
constexpr u32 THREADS = 256;

// A run's place in the matrix and in its row. One that lies outside adds nothing.
struct Place {
    u32 index, column;
    bool is_inside;
};

// Adds the last value of each run that `place_of` names to `sums`.
template <class F> DEVICE void evaluate(const Params& p, float (&sums)[4], F place_of) {
    struct alignas(16) Run {
        float each[4];
    };
    Run inputs[BATCH][INPUTS];
    UNROLL for (u32 i = 0; i < BATCH; i++) {
        const Place place = place_of(i);
        UNROLL for (u32 input = 0; input < INPUTS; input++) {
            const u32 at = SINGLE_ROWS >> input & 1 ? place.column : place.index;
            inputs[i][input] = ((const Run*)p.inputs[input].start)[place.is_inside ? at : 0];
        }
    }
    UNROLL for (u32 i = 0; i < BATCH; i++) {
        const Place place = place_of(i);
        if (!place.is_inside) continue;
        Run results[RESULTS + 1];
        UNROLL for (u32 j = 0; j < 4; j++) {
            float v[VALUES];
            UNROLL for (u32 input = 0; input < INPUTS; input++) v[input] = inputs[i][input].each[j];
            auto put = [&](u32 result, float value) { results[result].each[j] = value; };
            FORMULA
            sums[j] += v[VALUES - 1];
        }
        UNROLL for (int result = 0; result < RESULTS; result++) ((Run*)p.results[result].start)[place.index] = results[result];
    }
}

DEVICE float total_of(const float (&sums)[4]) { return (sums[0] + sums[1]) + (sums[2] + sums[3]); }

DEVICE void in_order(const Params& p) {
    float sums[4] = {};
    for (u32 first = blockIdx.x * BATCH * THREADS + threadIdx.x; first < p.runs; first += gridDim.x * BATCH * THREADS) {
        evaluate(p, sums, [&](u32 i) {
            const u32 index = first + i * THREADS;
            return Place{index, index % p.row_runs, index < p.runs};
        });
    }
    if (ENDING == NO_SUMS) return;
    float sum = across_block(total_of(sums), 0.0f, Sum());
    if (threadIdx.x == 0) ((float*)p.partials)[blockIdx.x] = sum;
    if (!is_last_block((u32*)p.counters, gridDim.x)) return;
    sum = 0;
    for (u32 block = threadIdx.x; block < gridDim.x; block += THREADS) sum += __ldcg((const float*)p.partials + block);
    sum = across_block(sum, 0.0f, Sum());
    if (threadIdx.x == 0) *(float*)p.sums = sum;
}

// `lanes` of a warp, a power of two, share a row.
DEVICE void along_rows(const Params& p) {
    const u32 row = thread_number() / p.lanes, own = threadIdx.x % p.lanes;
    float sums[4] = {};
    for (u32 first = own; first < p.row_runs; first += BATCH * p.lanes) {
        evaluate(p, sums, [&](u32 i) {
            const u32 column = first + i * p.lanes;
            return Place{row * p.row_runs + column, column, row < p.rows && column < p.row_runs};
        });
    }
    float sum = total_of(sums);
    for (u32 step = 1; step < p.lanes; step *= 2) sum += __shfl_xor_sync(~0u, sum, step);
    if (own == 0 && row < p.rows) ((float*)p.sums)[row] = sum;
}

// A block takes 32 columns, of 32 rows at a time; blockIdx.y is a share of the rows.
DEVICE void down_columns(const Params& p) {
    __shared__ float shared[32][33];
    const u32 column = 8 * blockIdx.x + threadIdx.x % 8, lane = threadIdx.x % 32;
    float sums[4] = {};
    for (u32 first = blockIdx.y * BATCH * 32 + threadIdx.x / 8; first < p.rows; first += gridDim.y * BATCH * 32) {
        evaluate(p, sums, [&](u32 i) {
            const u32 row = first + 32 * i;
            return Place{row * p.row_runs + column, column, row < p.rows && column < p.row_runs};
        });
    }
    UNROLL for (u32 j = 0; j < 4; j++) shared[threadIdx.x / 8][threadIdx.x % 8 * 4 + j] = sums[j];
    __syncthreads();
    float* partials = (float*)p.partials + (u64)blockIdx.x * gridDim.y * 32 + lane;
    float sum = 0;
    if (threadIdx.x < 32) {
        UNROLL for (u32 row = 0; row < 32; row++) sum += shared[row][lane];
        partials[32 * blockIdx.y] = sum;
    }
    if (!is_last_block((u32*)p.counters + blockIdx.x, gridDim.y) || threadIdx.x >= 32) return;
    sum = 0;
    _Pragma("unroll 16") for (u32 share = 0; share < gridDim.y; share++) sum += __ldcg(partials + 32 * share);
    if (32 * blockIdx.x + lane < 4 * p.row_runs) ((float*)p.sums)[32 * blockIdx.x + lane] = sum;
}

DEVICE void run(const Params& p) {
    await_inputs(p);
    if (ENDING == SUMS_OF_ROWS) along_rows(p);
    else if (ENDING == SUMS_OF_COLUMNS) down_columns(p);
    else in_order(p);
}
