// Adds up the results of the splits of K, and the addend if there is one.
#include "common.cuh"

DEVICE void run(const Params& p) {
    await_inputs(p);
    u64 index = thread_number(), row = index;
    if (index >= p.len) return;
    u64 column = peel(row, p.m);
    float sum = p.addend.present() ? *(const float*)p.addend.at(row, 0, column) : 0;
    _Pragma("unroll 4") for (u32 split = 0; split < p.splits; split++) {
        sum += ((const float*)p.partials)[split * p.len + index];
    }
    ((float*)p.out)[index] = sum;
}
