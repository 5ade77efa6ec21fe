// Writes the rows of staged.cuh: of the QUERIES, or else of the keys. A block takes ROWS of them, and a
// thread eight values of each half at a time. For queries it also writes the `bounds` of the keys
// that the block sees.
#include "flash_attn/range.cuh"
#include "flash_attn/staged.cuh"

constexpr u32 RUNS = LEN / 8, THREADS = 256, AT_ONCE = THREADS / RUNS, ROUNDS = ROWS / AT_ONCE;

// With VECTORS, all rows are whole and aligned runs.
DEVICE void read(const View& view, u32 dtype, const char* row, u32 first, u32 len, float (&values)[8]) {
    if (VECTORS && first < len) return load_eight(dtype, row + first * float_bytes(dtype), values);
    UNROLL for (u32 i = 0; i < 8; i++) {
        values[i] = !VECTORS && first + i < len ? load(dtype, row + (first + i) * view.strides[2]) : 0;
    }
}

DEVICE void run(const Params& p) {
    await_inputs(p);
    u64 group = blockIdx.x;
    const u32 block = peel(group, (p.rows + ROWS - 1) / ROWS), first = threadIdx.x % RUNS * 8;
    u32 begin = ~0u, end = 0;
    _Pragma("unroll 1") for (u32 round = 0; round < ROUNDS; round++) {
        const u32 own = round * AT_ONCE + threadIdx.x / RUNS, row = block * ROWS + own;
        const u32 token = row / p.ratio, head = group * p.ratio + row % p.ratio;
        const bool exists = row < p.rows;
        float left[8], right[8];
        read(p.left, VECTORS ? LEFT : p.left.dtype, p.left.at(head, token), first, exists ? p.depth : 0, left);
        read(p.right, VECTORS ? RIGHT : p.right.dtype, p.right.at(head, token), first, exists ? p.width : 0, right);
        Query query = {};
        if (QUERIES && exists && first == 0) {
            const uint2 range = range_of(p, token);
            query = {LOG2_E * p.lse.get(token, head), p.delta.get(token, head), range.x, max(range.x, range.y) - range.x};
            if (query.count > 0) begin = min(begin, range.x), end = max(end, range.y);
        }
        // A grad of zeros must not take delta out of range.
        float peak = fabsf(query.delta) / (1 << 20);
        UNROLL for (int i = 0; i < 8; i++) peak = fmaxf(peak, fabsf(right[i]));
        UNROLL for (u32 step = 1; step < RUNS; step *= 2) peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, step));
        const float scale = fitting_scale(peak);
        query.lse += (int)(__float_as_uint(scale) >> 23) - 127, query.delta *= scale;
        UNROLL for (int i = 0; i < 8; i++) right[i] *= scale;

        char* out = p.out + ((u64)blockIdx.x * ROWS + own) * PITCH;
        store_eight(AS_BF16 ? BF16 : F16, out + 2 * first, left);
        store_eight(F16, out + 2 * (LEN + first), right);
        if (first == 0 && QUERIES) *(Query*)(out + 4 * LEN) = query;
        if (first == 0 && !QUERIES) *(Key*)(out + 4 * LEN) = {inverse_scale(scale)};
    }
    if (!QUERIES) return;
    begin = across_block(begin, ~0u, Least()), end = across_block(end, 0u, Greatest());
    if (threadIdx.x == 0) ((uint2*)p.bounds)[blockIdx.x] = {begin, end};
}
