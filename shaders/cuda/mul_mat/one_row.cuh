// A tile of a block format times one row of x, with no weight ever scaled.
//
// A masked code is already an f16: a subnormal, which `mma` takes at full speed. The eight columns of
// the other operand hold the tile's runs of 32 values of x, and each product keeps the column that
// matches its codes. Lane 4g + t so ends with the bare sums of quarter t of rows g and g + 8, and
// applies the scales of that quarter alone.
#pragma once
#include "packed.cuh"

// Where run `index` of eight values of x lies, such that `load_matrices` meets no bank twice.
DEVICE u32 swizzled_run(u32 index) { return 16 * (index ^ (index / 8 & 3)); }

template <u32 D> struct OneRow {
    using F = Format<D>;
    // The groups in a quarter.
    static constexpr int OWN = F::LEN / F::GROUP / 4;
    static constexpr bool HAS_BARE_CODES = !has_table(D) && D != Q1_0;

    // The bit at which the codes of row g + 8 stay.
    static constexpr int UPPER_AT = F::LOW % 8;

    static DEVICE u32 operand(const u32* low, const u32* high, int pair) {
        if constexpr (HAS_BARE_CODES) return TileReader<D>::codes(low, high, pair, pair % 2 * UPPER_AT, 0);
        else return TileReader<D>::levels(low, high, pair);
    }

    // The steps and the offsets of a quarter of a row.
    static DEVICE void read_scales(const char* tile, u32 row, u32 quarter, float2 (&scales)[OWN]) {
        const char* header = tile + F::HEADERS_AT + 4 * F::HEADER * row;
        if constexpr (OWN == 1) {
            const u16* halves = (const u16*)header + (D == Q1_0 ? 0 : quarter);
            scales[0] = {F::BRAIN ? from_bf16(halves[0]) : from_f16(halves[0]),
                         has_offset(D) ? from_f16(halves[4]) : 0};
        } else {
            u32 factors = *(const u32*)header, steps, minima = 0;
            if constexpr (D == Q4_K || D == Q5_K) {
                const u16* halves = (const u16*)header + quarter % 2;
                // Two scales and two minima, as `six_bits` reads them.
                u32 own = halves[2] | (u32)halves[4] << 16;
                u32 low = __byte_perm(halves[6], halves[6] >> 4, 0x5410) & 0x0f0f0f0f;
                steps = quarter < 2 ? own & 0x3f3f3f3f : insert_bits(own >> 2, 0x30303030, low);
                minima = steps >> 16;
            } else if constexpr (OWN == 2) {
                steps = ((const u16*)header)[2 + quarter];
            } else {
                steps = ((const u32*)header)[1 + quarter];
                if (D == Q2_K) minima = steps >> 4 & 0x0f0f0f0f, steps &= 0x0f0f0f0f;
            }
            UNROLL for (int i = 0; i < OWN; i++) {
                scales[i] = {from_f16(factors) * byte_as_float(steps, i, has_offset(D) ? 0 : 128),
                             has_offset(D) ? -from_f16(factors >> 16) * byte_as_float(minima, i, 0) : 0};
            }
        }
    }

    // 0x4b000000 is 2^23.
    static DEVICE float byte_as_float(u32 word, int byte, int bias) {
        return __uint_as_float(__byte_perm(word, 0x4b000000, 0x7440 + byte)) - (8388608 + bias);
    }

    // The lane's parts of the results of its two rows. The tile is number `along` of its band, and
    // `x_sums` holds the sum of each group of x.
    static DEVICE float2 multiply(const char* tile, const char* x, const float* x_sums, u32 along) {
        const u32 lane = threadIdx.x % 32, quarter = lane % 4;
        u32 b[4];
        load_matrices<false>(b, x + swizzled_run((along * F::LEN + lane % 8 * F::LEN / 8) / 32 * 4 + lane / 8));
        float kept[2][OWN] = {};
        // Unrolled any further, the steps are interleaved until registers spill.
        _Pragma("unroll (F::HIGH > 0 ? 1 : 2)") for (u32 step = 0; step < F::STEPS; step++) {
            u32 low[F::LOW], high[2], a[16];
            TileReader<D>::load_planes(tile, step, low, high);
            UNROLL for (int pair = 0; pair < 16; pair++) a[pair] = operand(low, high, pair);
            UNROLL for (int first = 0; first < 4; first += F::GROUP / 16) {
                float c[4] = {};
                UNROLL for (int j = first; j < first + F::GROUP / 16; j++) {
                    mma<F::BRAIN>(c, a + 4 * j, b[j % 2 * 2], b[j % 2 * 2 + 1]);
                }
                const int own = 16 * first / F::GROUP % OWN;
                if (quarter == (64 * step + 16 * first) * 4 / F::LEN) {
                    kept[0][own] = c[own * F::GROUP / 32], kept[1][own] = c[2 + own * F::GROUP / 32];
                }
            }
        }
        float results[2] = {};
        UNROLL for (int row = 0; row < 2; row++) {
            float2 scales[OWN];
            read_scales(tile, pair_row(lane, row), quarter, scales);
            const float unit = HAS_BARE_CODES ? 1 << (24 - row * UPPER_AT) : 1;
            UNROLL for (int i = 0; i < OWN; i++) {
                float x_sum = x_sums[(4 * along + quarter) * OWN + i], sum = kept[row][i] * unit;
                if (zero_code(D) != 0) sum -= zero_code(D) * x_sum;
                results[row] += scales[i].x * sum;
                if (has_offset(D)) results[row] += scales[i].y * x_sum;
            }
        }
        return {results[0], results[1]};
    }
};
