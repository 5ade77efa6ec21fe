// An `out_prod` of f32 values over a short K, such as the mix of a token's experts. A thread gives
// one result.
#include "mul_mat/batches.cuh"

DEVICE void run(const Params& p) {
    u64 index = thread_number(), batch = index;
    if (index >= p.len) return await_inputs(p);
    const u64 m = peel(batch, p.m), row = batch, n = peel(batch, p.n);
    const char *w = p.w.at(0, m), *x = p.x.at(0, n);
    find_batch(p, batch, w, x);
    await_inputs(p);
    float sum = 0, addend = p.addend.present() ? *(const float*)p.addend.at(row, 0, m) : 0;
    _Pragma("unroll 8") for (u32 k = 0; k < p.k; k++) {
        sum += *(const float*)(w + k * p.w.strides[0]) * *(const float*)(x + k * p.x.strides[0]);
    }
    ((float*)p.out)[index] = sum + addend;
}
