// Each block's part of the sum of all values.
#include "common.cuh"

DEVICE void run(const Params& p) {
    await_inputs(p);
    float sum = 0;
    for (u64 step = thread_number(); step < p.walk.steps; step += (u64)gridDim.x * blockDim.x) {
        u64 at[1];
        locate(p.walk, step, at);
        sum += load(p.x.dtype, p.x.start + at[0]);
    }
    sum = across_block(sum, 0.0f, Sum());
    if (threadIdx.x == 0) ((float*)p.out)[blockIdx.x] = sum;
}
