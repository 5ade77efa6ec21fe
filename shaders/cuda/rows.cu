// The ops on whole rows of dtype X; FUNCTION names one of those below. A block takes a row, and reads
// it once for each pass. `other` is a mask or a gain, unless the op says otherwise.
#include "math.cuh"

struct Row {
    const Params& p;
    u64 at[3];

    DEVICE float x(u64 i) const { return load(X, p.x.start + at[0] + i * p.x.strides[0]); }
    DEVICE float other(u64 i, float absent) const {
        if (!p.other.present()) return absent;
        return load(p.other.dtype, p.other.start + at[1] + i * p.other.strides[0]);
    }
    template <class T> DEVICE void give(T result) const {
        if (threadIdx.x == 0) *(T*)(p.out + at[2]) = result;
    }
    DEVICE void put(u64 i, float value) const { store(X, p.out + at[2] + i * float_bytes(X), value); }
    template <class F> DEVICE void map(F value) const {
        for (u64 i = threadIdx.x; i < p.len; i += 4 * blockDim.x) {
            float values[4];
            UNROLL for (int j = 0; j < 4; j++) values[j] = value(min(i + j * blockDim.x, p.len - 1));
            UNROLL for (int j = 0; j < 4; j++) {
                if (i + j * blockDim.x < p.len) put(i + j * blockDim.x, values[j]);
            }
        }
    }
    template <class T, class C, class F> DEVICE T fold(T neutral, C combine, F value) const {
        T result = neutral;
        for (u64 i = threadIdx.x; i < p.len; i += 4 * blockDim.x) {
            T values[4];
            UNROLL for (int j = 0; j < 4; j++) values[j] = value(min(i + j * blockDim.x, p.len - 1));
            UNROLL for (int j = 0; j < 4; j++) {
                if (i + j * blockDim.x < p.len) result = combine(result, values[j]);
            }
        }
        return across_block(result, neutral, combine);
    }
    template <class F> DEVICE float sum(F value) const { return fold(0.0f, Sum(), value); }
    DEVICE float sum() const { return sum([&](u64 i) { return x(i); }); }
    DEVICE float squares(float centre) const {
        return sum([&](u64 i) { return (x(i) - centre) * (x(i) - centre); });
    }
    DEVICE void normalise(float centre, float size) const {
        float scale = 1 / size;
        map([&](u64 i) { return (x(i) - centre) * scale * other(i, 1); });
    }

    DEVICE void sum_rows() const { give(sum()); }
    DEVICE void mean() const { give(sum() / p.len); }
    DEVICE void max_rows() const { give(fold(-INF, Largest(), [&](u64 i) { return x(i); })); }
    DEVICE void argmax() const {
        give((u32)fold(~0ull, Least(), [&](u64 i) { return sort_key(x(i), i, true); }));
    }
    DEVICE void rms_norm() const { normalise(0, sqrtf(squares(0) / p.len + p.attr)); }
    DEVICE void l2_norm() const { normalise(0, larger(sqrtf(squares(0)), p.attr)); }
    DEVICE void norm() const {
        float centre = sum() / p.len;
        normalise(centre, sqrtf(squares(centre) / p.len + p.attr));
    }
    DEVICE void soft_max() const {
        auto score = [&](u64 i) { return fmaf(x(i), p.attr, other(i, 0)); };
        float top = fold(-INF, Largest(), score);
        float share = 1 / sum([&](u64 i) { return expf(score(i) - top); });
        map([&](u64 i) { return top == -INF ? 0 : expf(score(i) - top) * share; });
    }
    // x is the result's gradient, and `other` the norm's input or the softmax's result.
    DEVICE float along_other() const { return sum([&](u64 i) { return x(i) * other(i, 0); }); }
    DEVICE void rms_norm_back() const {
        float square = sum([&](u64 i) { return other(i, 0) * other(i, 0); }) / p.len + p.attr;
        float along = along_other() / p.len / square, scale = 1 / sqrtf(square);
#ifdef ADDS
        // It is f32, and lies as the result does.
        auto addend = [&](u64 i) { return ((const float*)(p.addend + at[2]))[i]; };
        map([&](u64 i) { return __fmul_rn(x(i) - other(i, 0) * along, scale) + addend(i); });
#else
        map([&](u64 i) { return (x(i) - other(i, 0) * along) * scale; });
#endif
    }
    DEVICE void soft_max_back() const {
        float along = along_other();
        map([&](u64 i) { return p.attr * other(i, 0) * (x(i) - along); });
    }
    DEVICE void cumsum() const {
        __shared__ float totals[32];
        const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
        float carried = 0;
        for (u64 first = 0; first < p.len; first += blockDim.x) {
            u64 i = first + threadIdx.x;
            float value = i < p.len ? x(i) : 0;
            UNROLL for (u32 step = 1; step < 32; step *= 2) {
                float earlier = __shfl_up_sync(~0u, value, step);
                if (lane >= step) value += earlier;
            }
            if (lane == 31) totals[warp] = value;
            __syncthreads();
            float total = lane < blockDim.x / 32 ? totals[lane] : 0;
            value += carried + across_warp(lane < warp ? total : 0, Sum());
            carried += across_warp(total, Sum());
            if (i < p.len) put(i, value);
            __syncthreads();
        }
    }
};

DEVICE void run(const Params& p) {
    Row row = {p};
    locate(p.walk, blockIdx.x, row.at);
    await_inputs(p);
    row.FUNCTION();
}
