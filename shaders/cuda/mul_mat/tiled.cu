// A product in f32 of plain operands with any strides: out[n][m] = Σ w[m][k]·x[n][k].
//
// A block of 256 threads takes TILE_M×TILE_N results, through steps of 16 along K. blockIdx.y is a split
// of K. OUTER means that the operands' rows run across K, and W_ACROSS or X_ACROSS that an operand's
// memory does. For CONVOLUTION, w is the windows of an image and x is the filters.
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

// One operand's share of a step. A thread loads LOADS values of it, next to its neighbours' in memory,
// and multiplies EACH.
template <u32 TILE, bool ACROSS> struct Side {
    static constexpr u32 LOADS = TILE / 16, EACH = TILE == 16 ? 2 : 4, THREADS = TILE / EACH;
    struct alignas(4 * EACH) Values {
        float each[EACH];
    };
    using Step = Values[16][THREADS + 4 / EACH];
    float next[LOADS];

    static DEVICE u32 row_of(u32 i) { return ACROSS ? threadIdx.x % TILE : threadIdx.x / 16 + 16 * i; }
    static DEVICE u32 k_of(u32 i) { return ACROSS ? (threadIdx.x + 256 * i) / TILE : threadIdx.x % 16; }
    template <class F> DEVICE void fetch(F read) {
        UNROLL for (u32 i = 0; i < LOADS; i++) next[i] = read(row_of(i), k_of(i));
    }
    DEVICE void share(Step& step) const {
        UNROLL for (u32 i = 0; i < LOADS; i++) ((float*)step[k_of(i)])[row_of(i)] = next[i];
    }
};

using WSide = Side<TILE_M, W_ACROSS>;
using XSide = Side<TILE_N, X_ACROSS>;

DEVICE void run(const Params& p) {
    __shared__ WSide::Step w_step;
    __shared__ XSide::Step x_step;
    await_inputs(p);
    u64 batch = blockIdx.x;
    const u32 first_m = peel(batch, (p.m + TILE_M - 1) / TILE_M) * TILE_M;
    const u32 first_n = peel(batch, (p.n + TILE_N - 1) / TILE_N) * TILE_N;
    const u32 begin = blockIdx.y * p.split_len, end = begin + min(p.split_len, p.k - begin);
    const u32 own_m = threadIdx.x % WSide::THREADS, own_n = threadIdx.x / WSide::THREADS;
    const char *w = p.w.start, *x = p.x.start;
    find_batch(p, batch, w, x);

    WSide w_side;
    XSide x_side;
    WSide::Values sums[XSide::EACH] = {};
    // The first round only fetches.
    for (u32 start = begin;; start += 16) {
        w_side.fetch([&](u32 m, u32 k) { return first_m + m < p.m && start + k < end ? read_w(p, w, first_m + m, start + k) : 0; });
        x_side.fetch([&](u32 n, u32 k) { return first_n + n < p.n && start + k < end ? read_x(p, x, first_n + n, start + k) : 0; });
        if (start > begin) {
            UNROLL for (int k = 0; k < 16; k++) {
                const WSide::Values ws = w_step[k][own_m];
                const XSide::Values xs = x_step[k][own_n];
                UNROLL for (u32 i = 0; i < XSide::EACH; i++) {
                    UNROLL for (u32 j = 0; j < WSide::EACH; j++) sums[i].each[j] += xs.each[i] * ws.each[j];
                }
            }
        }
        if (start >= end) break;
        __syncthreads();
        w_side.share(w_step), x_side.share(x_step);
        __syncthreads();
    }

    // All the addends are loaded before any result is stored.
    const u32 m = first_m + own_m * WSide::EACH, n = first_n + own_n * XSide::EACH;
    UNROLL for (u32 i = 0; i < XSide::EACH; i++) {
        UNROLL for (u32 j = 0; j < WSide::EACH; j++) {
            if (p.addend.present() && n + i < p.n && m + j < p.m) {
                sums[i].each[j] += ((const float*)p.addend.at(batch * p.n + n + i))[m + j];
            }
        }
    }
    UNROLL for (u32 i = 0; i < XSide::EACH; i++) {
        if (n + i >= p.n || m >= p.m) return;
        float* out = (float*)p.out + blockIdx.y * p.len + (batch * p.n + n + i) * p.m + m;
        if (p.m % WSide::EACH == 0) {
            *(WSide::Values*)out = sums[i];
            continue;
        }
        UNROLL for (u32 j = 0; j < WSide::EACH; j++) {
            if (m + j < p.m) out[j] = sums[i].each[j];
        }
    }
}
