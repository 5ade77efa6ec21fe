// Sums the rows of a gradient by their ids, into a table of zeros. A warp takes 128 columns of one
// row. If no earlier row has its id, it adds up all that have, in order, so no two write the same
// place and the result is the same in every run.
#include "common.cuh"

DEVICE void run(const Params& p) {
    await_inputs(p);
    u64 batch = thread_number() / 32, at[3];
    const u32 lane = threadIdx.x % 32, first_column = 128 * peel(batch, (p.columns + 127) / 128) + lane;
    const u32 own = peel(batch, p.count);
    if (batch >= p.walk.steps) return;
    locate(p.walk, batch, at);
    auto id_of = [&](u32 row) { return load_integer(p.ids.dtype, p.ids.at(row) + at[1]); };
    const i64 id = id_of(own);
    if ((u64)id >= p.table_rows) return report_bad_index(p);
    float sums[4] = {};
    for (u32 first = 0; first < p.count; first += 32) {
        u32 matches = __ballot_sync(~0u, first + lane < p.count && id_of(first + lane) == id);
        for (; matches; matches &= matches - 1) {
            u32 row = first + __ffs(matches) - 1;
            if (row < own) return;
            UNROLL for (u32 i = 0; i < 4; i++) {
                sums[i] += load(p.grad.dtype, p.grad.at(row, min(first_column + 32 * i, p.columns - 1)) + at[0]);
            }
        }
    }
    float* out = (float*)(p.table + at[2]) + id * p.columns;
    UNROLL for (u32 i = 0; i < 4; i++) {
        if (first_column + 32 * i < p.columns) out[first_column + 32 * i] = sums[i];
    }
}
