// A step of SGD or, with a count of steps, of AdamW. A thread updates one parameter, and its moments.
#include "common.cuh"

DEVICE void run(const Params& p) {
    await_inputs(p);
    u64 index = thread_number(), at[1];
    if (index >= p.walk.steps) return;
    locate(p.walk, index, at);
    float change = load(p.grad.dtype, p.grad.start + at[0]) * (p.factor.present() ? p.factor.get(0) : 1);
    if (p.step.present()) {
        // Updates a moment, and gives it without its bias.
        auto average = [&](int which, float sample) {
            const auto& moment = p.moments[which];
            float& value = ((float*)moment.values)[index];
            value = moment.old * value + moment.fresh * sample;
            return value / -expm1f(moment.logarithm * p.step.integer(0));
        };
        change = average(0, change) / (sqrtf(average(1, change * change)) + p.eps);
    }
    float& param = ((float*)p.param)[index];
    param -= p.rate.get(0) * (change + p.weight_decay * param);
}
