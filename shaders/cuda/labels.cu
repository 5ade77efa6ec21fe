// Two words for each row of the cross-entropy: its label, all ones if it is left out; and its share,
// which is the loss's gradient over the number of rows that count. One block does all.
#include "common.cuh"

constexpr i64 IGNORED = -100;

DEVICE void run(const Params& p) {
    await_inputs(p);
    float counted = 0;
    for (u32 row = threadIdx.x; row < p.rows; row += blockDim.x) counted += p.labels.integer(row) != IGNORED;
    const float share = (p.grad.present() ? p.grad.get(0) : 1) / fmaxf(across_block(counted, 0.0f, Sum()), 1);
    for (u32 row = threadIdx.x; row < p.rows; row += blockDim.x) {
        i64 label = p.labels.integer(row);
        bool counts = (u64)label < p.classes;
        if (!counts && label != IGNORED) report_bad_index(p);
        ((uint2*)p.targets)[row] = {counts ? (u32)label : ~0u, __float_as_uint(share)};
    }
}
