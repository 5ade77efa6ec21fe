// A product in f32 of plain operands with any strides: out[n][m] = Σ w[m][k]·x[n][k].
//
// A block of 16×16 threads takes 64×64 results, 4×4 each, through steps of 16 along K. blockIdx.y is
// a split of K. OUTER means that the operands' rows run across K. For CONVOLUTION, w is the windows
// of an image and x is the filters.
#include "mul_mat/batches.cuh"

DEVICE float read_w(const Params& p, const char* w, u32 m, u32 k) {
#if CONVOLUTION
    u32 tap = k % (p.kernel[0] * p.kernel[1]);
    u64 y = (u64)(m / p.out_width) * p.stride[0] + tap / p.kernel[1] * p.dilation[0] - p.padding[0];
    u64 x = (u64)(m % p.out_width) * p.stride[1] + tap % p.kernel[1] * p.dilation[1] - p.padding[1];
    if (y >= p.size[0] || x >= p.size[1]) return 0;
    return load(W, w + (p.w.at(0, k / (p.kernel[0] * p.kernel[1]), y, x) - p.w.start));
#else
    return value_in_row(W, w + (OUTER ? k : m) * p.w.strides[0], p.w.strides[1], OUTER ? m : k);
#endif
}

DEVICE float read_x(const Params& p, const char* x, u32 n, u32 k) {
#if CONVOLUTION
    u32 tap = k % (p.kernel[0] * p.kernel[1]);
    return p.x.get(n, k / (p.kernel[0] * p.kernel[1]), tap / p.kernel[1], tap % p.kernel[1]);
#else
    u64 offset = (OUTER ? k : n) * p.x.strides[0] + (OUTER ? n : k) * p.x.strides[1];
    return load(X_IS_F32 ? F32 : p.x.dtype, x + offset);
#endif
}

DEVICE void run(const Params& p) {
    __shared__ float4 w_tile[16][17], x_tile[16][17];
    await_inputs(p);
    u64 batch = blockIdx.x;
    const u32 first_m = peel(batch, (p.m + 63) / 64) * 64, first_n = peel(batch, (p.n + 63) / 64) * 64;
    const u32 begin = blockIdx.y * p.split_len, end = begin + min(p.split_len, p.k - begin);
    const char *w = p.w.start, *x = p.x.start;
    find_batch(p, batch, w, x);

    // A thread loads four values of each side, next to its neighbours' in memory.
    auto row_of = [](bool across, int i) { return across ? threadIdx.x % 64 : threadIdx.x / 16 + 16 * i; };
    auto k_of = [](bool across, int i) { return across ? threadIdx.x / 64 + 4 * i : threadIdx.x % 16; };
    constexpr bool W_ACROSS = OUTER || CONVOLUTION;
    float next_w[4], next_x[4], sums[4][4] = {};
    auto fetch = [&](u32 start) {
        UNROLL for (int i = 0; i < 4; i++) {
            u32 m = first_m + row_of(W_ACROSS, i), w_k = start + k_of(W_ACROSS, i);
            u32 n = first_n + row_of(OUTER, i), x_k = start + k_of(OUTER, i);
            next_w[i] = m < p.m && w_k < end ? read_w(p, w, m, w_k) : 0;
            next_x[i] = n < p.n && x_k < end ? read_x(p, x, n, x_k) : 0;
        }
    };
    // The first round only fetches.
    for (u32 start = begin;; start += 16) {
        fetch(start);
        if (start > begin) {
            UNROLL for (int k = 0; k < 16; k++) {
                float4 a = w_tile[k][threadIdx.x % 16], b = x_tile[k][threadIdx.x / 16];
                float ws[4] = {a.x, a.y, a.z, a.w}, xs[4] = {b.x, b.y, b.z, b.w};
                UNROLL for (int i = 0; i < 16; i++) sums[i / 4][i % 4] += xs[i / 4] * ws[i % 4];
            }
        }
        if (start >= end) break;
        __syncthreads();
        UNROLL for (int i = 0; i < 4; i++) {
            ((float*)w_tile[k_of(W_ACROSS, i)])[row_of(W_ACROSS, i)] = next_w[i];
            ((float*)x_tile[k_of(OUTER, i)])[row_of(OUTER, i)] = next_x[i];
        }
        __syncthreads();
    }
    float* out = (float*)p.out + blockIdx.y * p.len;
    UNROLL for (int i = 0; i < 16; i++) {
        u32 n = first_n + threadIdx.x / 16 * 4 + i / 4, m = first_m + threadIdx.x % 16 * 4 + i % 4;
        if (n >= p.n || m >= p.m) continue;
        float addend = p.addend.present() ? *(const float*)p.addend.at(batch * p.n + n, 0, m) : 0;
        out[(batch * p.n + n) * p.m + m] = sums[i / 4][i % 4] + addend;
    }
}
