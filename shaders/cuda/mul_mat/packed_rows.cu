// `get_rows` from a packed matrix. A thread gives one value.
#include "packed.cuh"

DEVICE void run(const Params& p) {
    using F = Format<W>;
    await_inputs(p);
    u64 index = thread_number(), pick = index;
    u32 column = peel(pick, p.k);
    if (pick >= p.picks) return;
    u64 row = p.ids.integer(pick);
    if (row >= p.m) return report_bad_index(p);
    u64 tile = row / 16 * ((p.k + F::LEN - 1) / F::LEN) + column / F::LEN;
    ((float*)p.out)[index] = value_in_tile<W>(p.table + tile * F::BYTES, row % 16, column % F::LEN);
}
