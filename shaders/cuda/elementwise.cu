// One unary or binary op; FUNCTION names it in functions.cuh. With VECTORS a step is eight values, and
// an operand that does not move along them is read once.
#include "functions.cuh"

DEVICE void read(u32 dtype, const char* at, bool repeats, float (&values)[8]) {
    if (BINARY && repeats) {
        float value = load(dtype, at);
        UNROLL for (int i = 0; i < 8; i++) values[i] = value;
    } else {
        load_eight(dtype, at, values);
    }
}

DEVICE void run(const Params& p) {
    await_inputs(p);
    u64 at[3];
    if (!VECTORS) {
        if (thread_number() >= p.walk.steps) return;
        locate(p.walk, thread_number(), at);
        float x = load(A_DTYPE, p.a.start + at[0]), y = BINARY ? load(B_DTYPE, p.b.start + at[1]) : 0;
        return store(A_DTYPE, p.out + at[2], FUNCTION(A_DTYPE, x, y, p.first, p.second));
    }
    float x[STEPS][8], y[STEPS][8] = {};
    u64 targets[STEPS], first_step = (u64)STEPS * blockIdx.x * blockDim.x + threadIdx.x;
    UNROLL for (int i = 0; i < STEPS; i++) {
        const u64 step = min(first_step + i * blockDim.x, p.walk.steps - 1);
        if (ONE_AXIS) {
            UNROLL for (int operand = 0; operand < 3; operand++) at[operand] = step * p.walk.axes[0].strides[operand];
        } else {
            locate(p.walk, step, at);
        }
        read(A_DTYPE, p.a.start + at[0], p.a_repeats, x[i]);
        if (BINARY) read(B_DTYPE, p.b.start + at[1], p.b_repeats, y[i]);
        targets[i] = at[2];
    }
    UNROLL for (int i = 0; i < STEPS; i++) {
        UNROLL for (int j = 0; j < 8; j++) x[i][j] = FUNCTION(A_DTYPE, x[i][j], y[i][j], p.first, p.second);
        if (first_step + i * blockDim.x < p.walk.steps) store_eight(A_DTYPE, p.out + targets[i], x[i]);
    }
}
