// Adds up the results of the splits of K, and the addend if there is one. A thread takes RUN
// neighbours in a row. Where it DESCENDS, the sums are the gradient of `out`, as in update.cu.
#include "common.cuh"

struct alignas(4 * RUN) Run {
    float each[RUN];
};

DEVICE void run(const Params& p) {
    await_inputs(p);
    u64 index = thread_number(), row = RUN * index;
    if (RUN * index >= p.len) return;
    const u64 column = peel(row, p.m);
    Run sums = {};
#ifdef DESCENDS
    const Run params = ((const Run*)p.out)[index];
    const float factor = p.factor.present() ? p.factor.get(0) : 1, rate = p.rate.get(0);
#endif
    UNROLL for (u32 i = 0; i < RUN; i++) {
        if (p.addend.present()) sums.each[i] = *(const float*)p.addend.at(row, 0, column + i);
    }
    for (u32 first = 0; first < p.splits; first += 4) {
        Run parts[4] = {};
        UNROLL for (u32 i = 0; i < 4; i++) {
            if (first + i < p.splits) parts[i] = ((const Run*)p.partials)[(first + i) * (p.len / RUN) + index];
        }
        UNROLL for (u32 i = 0; i < 4 * RUN; i++) sums.each[i % RUN] += parts[i / RUN].each[i % RUN];
    }
#ifdef DESCENDS
    UNROLL for (u32 i = 0; i < RUN; i++) {
        sums.each[i] = params.each[i] - rate * (sums.each[i] * factor + p.weight_decay * params.each[i]);
    }
#endif
    ((Run*)p.out)[index] = sums;
}
