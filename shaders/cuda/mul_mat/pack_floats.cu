// Rewrites a matrix of dtype W, or where it TRANSPOSES its transpose, as the tiles of a 16-bit float in
// packed.cuh. The matrix is PACKED already, or lies in aligned WORDS of two values, or has any strides.
//
// Such a band is just a list of `mma` operands, of 16×16 values and 512 bytes. A warp reads as many as
// one tile of W holds. Where it RESCALES, bf16 becomes f16, by the scales of column_scales.cu.
#include "math.cuh"
#include "packed.cuh"

using F = Format<W>;

DEVICE u32 read_pair(const Params& p, u32 row, u32 column) {
    if (row >= p.rows || column >= p.columns) return 0;
    const char* line = p.w.at(row);
    if (WORDS) return *(const u32*)(line + 2 * column);
    auto value = [&](u32 at) { return at < p.columns ? value_in_row(W, line, p.w.strides[1], at) : 0; };
    return to_pair<F::BRAIN>(value(column), value(column + 1));
}

DEVICE void run(const Params& p) {
    await_inputs(p);
    // Neighbouring warps write neighbouring operands.
    const u32 lane = threadIdx.x % 32;
    u64 slow = thread_number() / 32;
    const u32 fast = peel(slow, TRANSPOSES ? p.bands : p.band_tiles);
    if (slow >= (TRANSPOSES ? p.band_tiles : p.bands)) return;
    const u32 band = TRANSPOSES ? fast : slow, tile = TRANSPOSES ? slow : fast;
    const bool is_inside = 16 * band < p.rows;

    u32 pairs[F::STEPS][16] = {};
    if (PACKED && is_inside) {
        TileReader<W> reader;
        reader.open(p.w.start + ((u64)band * p.band_tiles + tile) * F::BYTES);
        UNROLL for (int step = 0; step < F::STEPS; step++) reader.read(step, pairs[step]);
    }
    auto read_step = [&](u32 step, u32 (&to)[16]) {
        auto column_of = [&](int i) { return tile * F::LEN + 64 * step + pair_column(lane, i); };
        UNROLL for (int i = 0; i < 16; i++) to[i] = read_pair(p, 16 * band + pair_row(lane, i), column_of(i));
        UNROLL for (int i = 0; RESCALES && i < 16; i++) {
            const float2 units = *(const float2*)((const float*)p.scales + min(column_of(i), (p.columns - 1) & ~1));
            to[i] = to_f16_pair(from_bf16(to[i]) * inverse_scale(units.x), from_bf16(to[i] >> 16) * inverse_scale(units.y));
        }
    };
    auto write = [&](u32 index, const u32* a) {
        const u32 along = tile * F::LEN / 16 + index;
        uint4* out = (uint4*)p.out + lane;
        if (!TRANSPOSES) {
            out[32 * ((u64)band * p.band_tiles * (F::LEN / 16) + along)] = {a[0], a[1], a[2], a[3]};
        } else if (16 * along < p.columns) {
            out[32 * ((u64)along * p.bands + band)] = {transposed(a[0]), transposed(a[2]), transposed(a[1]), transposed(a[3])};
        }
    };
    if (PACKED || WORDS) {
        UNROLL for (int step = 0; WORDS && step < F::STEPS; step++) read_step(step, pairs[step]);
        UNROLL for (int i = 0; i < 4 * F::STEPS; i++) write(i, pairs[i / 4] + i % 4 * 4);
        return;
    }
    _Pragma("unroll 1") for (u32 step = 0; step < F::STEPS; step++) {
        read_step(step, pairs[0]);
        UNROLL for (int i = 0; i < 4; i++) write(4 * step + i, pairs[0] + 4 * i);
    }
}
