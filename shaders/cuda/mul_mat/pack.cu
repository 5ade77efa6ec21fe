// Rewrites matrices of dtype W in the layout of packed.cuh. A warp writes a tile; what lies past
// the matrix's edges decodes to zeros.
#include "packed.cuh"

using F = Format<W>;

DEVICE u32 header_word(const char* row, u64 stride, u32 first, u32 k, u32 word) {
    auto block = [&](u32 i) { return (const u8*)row + (first / block_len(W) + i) * stride; };
    if (block_len(W) == 32) {
        auto half = [&](u32 i) -> u32 {
            if (first + 32 * i >= k) return 0;
            return W == MXFP4 ? power_bits(block(i)[0]) : bits_at(block(i) + word / 2 * 2);
        };
        return half(word % 2 * 2) | half(word % 2 * 2 + 1) << 16;
    }
    const u8* b = block(0);
    if (word == 0) return bits_at(b + d_at(W)) | (has_offset(W) ? bits_at(b + d_at(W) + 2) << 16 : 0);
    u32 bytes = 0;
    for (u32 i = 0; i < 4; i++) {
        u32 at = 4 * (word - 1) + i;
        u32 byte = W == Q2_K ? b[at] : has_offset(W) ? b[4 + at] : multipliers(W, b, at * F::GROUP).x + 128;
        bytes |= byte << 8 * i;
    }
    return bytes;
}

DEVICE void run(const Params& p) {
    await_inputs(p);
    u64 number = thread_number() / 32, matrix = number;
    if (number >= p.tiles) return;
    u32 lane = threadIdx.x % 32;
    u32 first = peel(matrix, (p.k + F::LEN - 1) / F::LEN) * F::LEN;
    u32 top = peel(matrix, (p.m + 15) / 16) * 16;
    char* tile = p.out + number * F::BYTES;

    auto code = [&](u32 row, u32 column) -> u32 {
        if (row >= p.m || column >= p.k) return 0;
        const char* block = p.w.at(matrix, row, column / block_len(W));
        return is_float(W) ? *(const u16*)block : code_of(W, (const u8*)block, column % block_len(W));
    };
    _Pragma("unroll 1") for (u32 step = 0; step < F::STEPS; step++) {
        char* planes = tile + step * F::STEP_BYTES;
        u32 low = 0, high = 0;
        _Pragma("unroll 1") for (u32 pair = 0; pair < 16; pair++) {
            u32 row = top + pair_row(lane, pair), column = first + 64 * step + pair_column(lane, pair);
            u32 codes = code(row, column) | code(row, column + 1) << 16;
            auto add = [&](u32& word, char* plane, u32 bits, u32 fields) {
                word |= (fields & 0x10001u * ((1 << bits) - 1)) << pair * bits % 16;
                if ((pair + 1) * bits % 16 != 0) return;
                *(u32*)(plane + word_at(bits, lane, pair * bits / 16)) = word;
                word = 0;
            };
            add(low, planes, F::LOW, codes);
            if (F::HIGH > 0) add(high, planes + 128 * F::LOW, F::HIGH, codes >> F::LOW);
        }
    }
    if (lane >= 16) return;
    for (int word = 0; word < F::HEADER; word++) {
        ((u32*)(tile + F::HEADERS_AT))[lane * F::HEADER + word] = top + lane >= p.m
            ? 0 : header_word(p.w.at(matrix, top + lane), p.w.strides[2], first, p.k, word);
    }
}
