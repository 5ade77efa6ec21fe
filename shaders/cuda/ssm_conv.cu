// A depthwise convolution. A thread gives one value.
#include "common.cuh"

DEVICE void run(const Params& p) {
    await_inputs(p);
    u64 index = thread_number(), token = index;
    if (index >= p.len) return;
    u64 channel = peel(token, p.channels);
    float sum = 0;
    for (u64 tap = 0; tap < p.taps; tap++) sum += p.x.get(channel, token + tap) * p.w.get(channel, tap);
    ((float*)p.out)[index] = sum;
}
