// start + i·step, worked out in f64.
#include "common.cuh"

DEVICE void run(const Params& p) {
    await_inputs(p);
    u64 index = thread_number();
    if (index < p.len) ((float*)p.out)[index] = p.start + index * p.step;
}
