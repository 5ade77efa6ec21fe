// Adds each expert's bias. A thread gives one value.
#include "common.cuh"

DEVICE void run(const Params& p) {
    await_inputs(p);
    u64 index = thread_number(), token = index;
    if (index >= p.len) return;
    u64 m = peel(token, p.m), choice = peel(token, p.used), expert = p.ids.integer(token, choice);
    if (expert >= p.experts) return report_bad_index(p);
    store(p.x.dtype, p.out + index * float_bytes(p.x.dtype), p.x.get(token, choice, m) + p.bias.get(expert, m));
}
