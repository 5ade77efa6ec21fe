// Weights packed for the tensor cores.
//
// A matrix is a list of bands of 16 rows, and a band is a list of tiles along K:
//
//     tile = step, step[, step, step], a header for each of the 16 rows
//     step = the low bits of 16×64 codes, then their high bits
//
// A step is four `mma` operands. Each lane has 16 pairs of codes in it, and a plane of b bits gives
// the lane b words; the two codes of a pair lie 16 bits apart, so one mask makes an f16 pair of them.
// A header holds, in words:
//
//     blocks of 32    four d, then four m if the format has them; mxfp4's d is a bf16
//     q1_0            d
//     q4_k, q5_k      d and m, then the block's own 12 bytes of scales
//     q2_k            d and m, then the block's own 16 bytes of scales
//     the others      d, then a byte for each scale, plus 128
#pragma once
#include "blocks.cuh"

template <u32 D> struct Format {
    static constexpr int LOW = is_float(D) ? 16 : D == Q8_0 ? 8 : D == Q1_0 ? 1
                               : D == Q2_K || D == Q3_K ? 2 : 4;
    static constexpr int HIGH = D == Q6_K ? 2 : D == Q3_K || D == Q5_K || D == Q5_0 || D == Q5_1;
    static constexpr int HEADER = is_float(D) ? 0 : D == Q1_0 ? 1 : D == IQ4_XS ? 3
                                  : block_len(D) == 32 ? (has_offset(D) ? 4 : 2)
                                  : D == Q4_K || D == Q5_K ? 4 : 5;
    static constexpr int STEPS = block_len(D) == 256 ? 4 : 2;
    static constexpr int LEN = 64 * STEPS;
    static constexpr int STEP_BYTES = 128 * (LOW + HIGH);
    static constexpr int HEADERS_AT = STEPS * STEP_BYTES;
    static constexpr int BYTES = HEADERS_AT + 64 * HEADER;
    // The values that share a scale.
    static constexpr int GROUP = HEADER == 5 ? 16 : 32;
    // It multiplies as bf16. mxfp4's exponents reach past f16's.
    static constexpr bool BRAIN = D == BF16 || D == MXFP4;
};

// Where a lane's word lies in a plane of `bits`. Lanes load up to four words at once.
DEVICE constexpr u32 word_at(u32 bits, u32 lane, u32 word) {
    return bits < 4 ? 4 * (lane * bits + word) : word / 4 * 512 + lane * 16 + word % 4 * 4;
}

// The row, and the first of the two columns, of a lane's pair in a step.
DEVICE u32 pair_row(u32 lane, u32 pair) { return lane / 4 + pair % 2 * 8; }
DEVICE u32 pair_column(u32 lane, u32 pair) { return pair / 2 * 8 + lane % 4 * 2; }

// One value of a tile, as exactly as from its block.
template <u32 D> DEVICE float value_in_tile(const char* tile, u32 row, u32 column) {
    using F = Format<D>;
    u32 lane = row % 8 * 4 + column % 8 / 2, pair = column % 64 / 8 * 2 + row / 8;
    auto bits_in = [&](u32 plane_at, u32 bits) {
        const char* plane = tile + column / 64 * F::STEP_BYTES + plane_at;
        u32 word = *(const u32*)(plane + word_at(bits, lane, pair * bits / 16));
        return word >> (pair * bits % 16 + column % 2 * 16) & ((1 << bits) - 1);
    };
    u32 code = bits_in(0, F::LOW);
    if constexpr (F::HIGH > 0) code |= bits_in(128 * F::LOW, F::HIGH) << F::LOW;
    if (is_float(D)) return D == F16 ? from_f16(code) : from_bf16(code);

    const u8* header = (const u8*)tile + F::HEADERS_AT + 4 * F::HEADER * row;
    u32 group = column / F::GROUP;
    if (block_len(D) == 32) {
        u16 m = has_offset(D) ? bits_at(header + 8 + 2 * group) : 0;
        return value_of(D, bits_at(header + 2 * group), m, {1, 1}, code);
    }
    int2 times = D == Q1_0 ? int2{1, 1}
                 : D == Q2_K ? multipliers(D, header + 4, column)
                 : has_offset(D) ? multipliers(D, header, column)
                                 : int2{header[4 + group] - 128, 0};
    return value_of(D, bits_at(header), bits_at(header + 2), times, code);
}

template <int N> DEVICE void load_words(u32* words, const char* at, int stride) {
    if constexpr (N % 4 == 0) {
        UNROLL for (int i = 0; i < N; i += 4) {
            uint4 four = *(const uint4*)(at + i / 4 * stride);
            words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
        }
    } else if constexpr (N == 2) {
        uint2 two = *(const uint2*)at;
        words[0] = two.x, words[1] = two.y;
    } else {
        UNROLL for (int i = 0; i < N; i++) words[i] = ((const u32*)at)[i];
    }
}

// The f16 pair (2^(10 − at) + n) twice. A code put at bit `at` of its mantissa adds itself to it.
DEVICE constexpr u32 magic(int at, int n = 0) { return 0x10001u * ((25 - at) << 10 | n << at); }

// Turns a lane's share of a tile into `mma` operands.
template <u32 D> struct TileReader {
    using F = Format<D>;
    const char* tile;
    // Of the lane's two rows. For q4_k and q5_k, words 1 to 4 become 8 scales and 8 minima.
    u32 headers[2][5];

    DEVICE void open(const char* at) {
        tile = at;
        UNROLL for (int row = 0; row < 2; row++) {
            u32* h = headers[row];
            if constexpr (F::HEADER > 0) {
                load_words<F::HEADER>(h, tile + F::HEADERS_AT + 4 * F::HEADER * pair_row(threadIdx.x % 32, row), 0);
            }
            if constexpr (D == Q4_K || D == Q5_K) {
                u32 scales = h[1], minima = h[2], halves = h[3];
                h[1] = scales & 0x3f3f3f3f;
                h[2] = (halves & 0x0f0f0f0f) | (scales >> 2 & 0x30303030);
                h[3] = minima & 0x3f3f3f3f;
                h[4] = (halves >> 4 & 0x0f0f0f0f) | (minima >> 2 & 0x30303030);
            }
        }
    }

    // Two bytes of a word, less `bias`, as an f16 pair.
    static DEVICE u32 bytes_as_pair(u32 word, bool upper, int bias) {
        return sub_pairs(__byte_perm(word, 0x64646464, upper ? 0x4342 : 0x4140), magic(0, bias));
    }

    // The steps, or the offsets, of groups 2i and 2i + 1 of a row.
    DEVICE u32 scales(int row, int i, bool offsets) const {
        const u32* h = headers[row];
        if constexpr (D == Q1_0) return twice(h[0], false);
        else if constexpr (block_len(D) == 32) return h[i + 2 * offsets];
        else {
            u32 word = D == Q2_K ? h[1 + i / 2] >> 4 * offsets & 0x0f0f0f0f : h[1 + i / 2 + 2 * offsets];
            u32 factor = offsets ? twice(h[0] ^ 0x80000000, true) : twice(h[0], false);
            return mul_pairs(bytes_as_pair(word, i % 2, has_offset(D) ? 0 : 128), factor);
        }
    }

    // The biased levels of the four 4-bit codes in the low half of `codes`, a byte each.
    static DEVICE u32 look_up(u32 codes) {
        u32 lower = __byte_perm(table_word(D, 0), table_word(D, 1), codes & 0x7777);
        u32 upper = __byte_perm(table_word(D, 2), table_word(D, 3), codes & 0x7777);
        return __byte_perm(lower, upper, 0x3210 | (codes >> 1 & 0x4444));
    }

    // The two codes of a pair, moved to bit `at` of their halves, over the bits of `rest`.
    static DEVICE u32 codes(const u32* low, const u32* high, int pair, int at, u32 rest) {
        u32 word = low[pair * F::LOW / 16] >> (pair * F::LOW % 16 - at);
        u32 bits = insert_bits(word, 0x10001u * ((1 << F::LOW) - 1) << at, rest);
        if constexpr (F::HIGH > 0) {
            u32 top = high[pair * F::HIGH / 16];
            int from = pair * F::HIGH % 16, to = at + F::LOW;
            top = from > to ? top >> (from - to) : top << (to - from);
            bits = insert_bits(top, 0x10001u * ((1 << F::HIGH) - 1) << to, bits);
        }
        return bits;
    }

    static DEVICE void load_planes(const char* tile, int step, u32* low, u32* high) {
        const char* planes = tile + step * F::STEP_BYTES;
        load_words<F::LOW>(low, planes + word_at(F::LOW, threadIdx.x % 32, 0), 512);
        if constexpr (F::HIGH > 0) {
            load_words<F::HIGH>(high, planes + 128 * F::LOW + word_at(F::HIGH, threadIdx.x % 32, 0), 0);
        }
    }

    static DEVICE u32 levels(const u32* low, const u32* high, int pair) {
        u32 word = low[pair * F::LOW / 16];
        int shift = pair * F::LOW % 16, at = shift % 8;
        if constexpr (has_table(D)) {
            u32 bytes = __byte_perm(look_up(word), look_up(word >> 16), 0x0400 + 0x0101 * (pair % 4));
            // In bf16, 0x4300 is 128, 0x3f80 is 1 and 0xc30c is −140.
            if constexpr (F::BRAIN) {
                return fma_pairs<true>(insert_bits(bytes, 0x00ff00ff, 0x43004300), 0x3f803f80, 0xc30cc30c);
            } else {
                return sub_pairs(insert_bits(bytes, 0x00ff00ff, magic(0)), magic(0, table_bias(D)));
            }
        } else if constexpr (D == Q1_0) {
            return insert_bits(~word << (15 - shift), 0x80008000, 0x3c003c00);
        } else {
            return sub_pairs(codes(low, high, pair, at, magic(at)), magic(at, zero_code(D)));
        }
    }

    // A pair of a block format, from the planes of its step. `step` and `pair` must be constants.
    DEVICE u32 decode(const u32* low, const u32* high, int step, int pair) const {
        const int group = (64 * step + pair / 4 * 16) / F::GROUP;
        const u32 level = levels(low, high, pair), scale = twice(scales(pair % 2, group / 2, false), group % 2);
        if constexpr (has_offset(D)) return fma_pairs<false>(level, scale, twice(scales(pair % 2, group / 2, true), group % 2));
        else if constexpr (F::BRAIN) return fma_pairs<true>(level, scale, 0);
        else return mul_pairs(level, scale);
    }

    // Operand j of the step is pairs[4j] to pairs[4j + 3].
    DEVICE void read(int step, u32 (&pairs)[16]) const {
        if constexpr (is_float(D)) {
            load_planes(tile, step, pairs, nullptr);
        } else {
            u32 low[F::LOW], high[2];
            load_planes(tile, step, low, high);
            UNROLL for (int pair = 0; pair < 16; pair++) pairs[pair] = decode(low, high, step, pair);
        }
    }
};

// A warp starts to copy one tile to shared memory. Each lane names its first 16 bytes on both sides.
template <u32 D> DEVICE void fetch_tile(u32 to, const char* from) {
    UNROLL for (int at = 0; at < Format<D>::BYTES; at += 512) {
        if (at + 512 <= Format<D>::BYTES || threadIdx.x % 32 < Format<D>::BYTES % 512 / 16) {
            copy_async(to + at, from + at);
        }
    }
}
