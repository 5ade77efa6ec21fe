// A step of SGD or, with a count of steps, of AdamW. A thread updates EACH parameters, a block apart, and
// their moments. It loads all before it stores any.
#include "common.cuh"

DEVICE void run(const Params& p) {
    await_inputs(p);
    const u64 first = (u64)EACH * blockIdx.x * blockDim.x + threadIdx.x;
    float grads[EACH], params[EACH], moments[2][EACH];
    UNROLL for (int i = 0; i < EACH; i++) {
        u64 index = min(first + i * blockDim.x, p.walk.steps - 1), at[1];
        locate(p.walk, index, at);
        grads[i] = load(GRAD, p.grad.start + at[0]), params[i] = ((const float*)p.param)[index];
        UNROLL for (int j = 0; ADAMW && j < 2; j++) moments[j][i] = ((const float*)p.moments[j].values)[index];
    }
    const float factor = p.factor.present() ? p.factor.get(0) : 1, rate = p.rate.get(0);
    float unbiasing[2];
    UNROLL for (int j = 0; ADAMW && j < 2; j++) unbiasing[j] = -1 / expm1f(p.moments[j].logarithm * p.step.integer(0));
    UNROLL for (int i = 0; i < EACH; i++) {
        const u64 index = first + i * blockDim.x;
        if (index >= p.walk.steps) return;
        // Updates a moment, and gives it without its bias.
        auto average = [&](int j, float sample) {
            float value = p.moments[j].old * moments[j][i] + p.moments[j].fresh * sample;
            ((float*)p.moments[j].values)[index] = value;
            return value * unbiasing[j];
        };
        float change = grads[i] * factor;
        if (ADAMW) change = average(0, change) / (quick_sqrt(average(1, change * change)) + p.eps);
        ((float*)p.param)[index] = params[i] - rate * (change + p.weight_decay * params[i]);
    }
}
