// `rms_norm` of dense f32 rows that a block keeps in its registers, KEPT runs of four to a thread.
// Forwards, `other` is a gain if there is one, and the result may be stored both without and with it.
// BACKWARDS, `other` is the result's gradient, and there may be an addend.
#include "common.cuh"

struct alignas(16) Run {
    float each[4];
};

DEVICE void run(const Params& p) {
    const u64 start = (u64)blockIdx.x * p.row_runs;
    auto at = [&](u32 i) { return threadIdx.x + i * blockDim.x; };
    Run x[KEPT] = {}, other[KEPT] = {}, addend[KEPT];
    await_inputs(p);
    UNROLL for (u32 i = 0; i < KEPT; i++) {
        if (at(i) >= p.row_runs) continue;
        x[i] = ((const Run*)p.x)[start + at(i)];
        if (p.other) other[i] = ((const Run*)p.other)[(BACKWARDS ? start : 0) + at(i)];
        if (BACKWARDS && p.addend) addend[i] = ((const Run*)p.addend)[start + at(i)];
    }
    float squares = 0, along = 0;
    UNROLL for (u32 i = 0; i < 4 * KEPT; i++) {
        const float value = x[i / 4].each[i % 4];
        squares += value * value, along += value * other[i / 4].each[i % 4];
    }
    const float len = 4 * p.row_runs, square = across_block(squares, 0.0f, Sum()) / len + p.eps;
    const float scale = 1 / sqrtf(square);
    if (BACKWARDS) along = across_block(along, 0.0f, Sum()) / len / square;
    UNROLL for (u32 i = 0; i < KEPT; i++) {
        if (at(i) >= p.row_runs) continue;
        Run bare, result;
        UNROLL for (u32 j = 0; j < 4; j++) {
            const float value = __fmul_rn(BACKWARDS ? other[i].each[j] - x[i].each[j] * along : x[i].each[j], scale);
            bare.each[j] = value;
            if (BACKWARDS) result.each[j] = p.addend ? value + addend[i].each[j] : value;
            else result.each[j] = p.other ? value * other[i].each[j] : value;
        }
        if (!BACKWARDS && p.bare) ((Run*)p.bare)[start + at(i)] = bare;
        ((Run*)p.out)[start + at(i)] = result;
    }
}
