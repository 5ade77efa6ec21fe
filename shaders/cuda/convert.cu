// `cast`, `get_rows` and `set_rows`, from dtype FROM to TO. The walk is over rows. A thread converts
// one value, one block where it ENCODES, or eight values with VECTORS.
#include "blocks.cuh"

#if ENCODES
// One store, since every block is aligned to it: ptxas 13.0 compiles a store of an f16's low byte
// as a conversion of its value.
DEVICE void put_half(u8* at, float value) { *(u16*)at = to_f16(value); }

// As abi/ops/src/blocks/encode.rs. Each rounding decides bits, so no two operations may fuse.
template <class F> DEVICE void encode(u8* block, F value) {
    if (TO == Q1_0) {
        double total = 0;
        for (u32 byte = 0; byte < 16; byte++) {
            u32 bits = 0;
            for (u32 i = 0; i < 8; i++) {
                float x = value(8 * byte + i);
                total += fabsf(x), bits |= (x >= 0) << i;
            }
            block[2 + byte] = bits;
        }
        return put_half(block, total / 128);
    }
    float x[32];
    UNROLL for (int i = 0; i < 32; i++) x[i] = value(i);
    float peak = x[0], least = x[0], greatest = x[0];
    UNROLL for (int i = 1; i < 32; i++) {
        peak = fabsf(x[i]) > fabsf(peak) || x[i] != x[i] ? x[i] : peak;
        least = x[i] < least || x[i] != x[i] ? x[i] : least;
        greatest = x[i] > greatest ? x[i] : greatest;
    }
    const int top = TO == Q5_0 || TO == Q5_1 ? 31 : 15;
    float step = TO == Q8_0 ? fabsf(peak) / 127 : has_offset(TO) ? (greatest - least) / top : peak / -zero_code(TO);
    float per_step = step == 0 ? 0 : 1 / step;
    put_half(block, step);
    if (has_offset(TO)) put_half(block + 2, least);
    auto code = [&](int i) -> u32 {
        float level = __fmul_rn(has_offset(TO) ? x[i] - least : x[i], per_step);
        level = TO == Q8_0 ? roundf(level) : __fadd_rn(level, zero_code(TO) + 0.5f);
        int whole = fabsf(level) < INF ? (int)level : 0;
        return TO == Q8_0 ? whole : min(whole, top);
    };
    u8* codes = block + (has_offset(TO) ? 4 : 2);
    if (TO == Q8_0) {
        UNROLL for (int i = 0; i < 32; i++) codes[i] = code(i);
        return;
    }
    u32 fifth_bits = 0;
    UNROLL for (int i = 0; i < 16; i++) {
        u32 low = code(i), high = code(i + 16);
        codes[(top == 31 ? 4 : 0) + i] = (low & 15) | high << 4;
        fifth_bits |= (low >> 4) << i | (high >> 4) << (i + 16);
    }
    UNROLL for (int i = 0; i < (top == 31 ? 4 : 0); i++) codes[i] = fifth_bits >> 8 * i;
}
#endif

DEVICE void run(const Params& p) {
    await_inputs(p);
    u64 row = thread_number(), part = peel(row, p.parts), at[3];
    if (row >= p.walk.steps) return;
    locate(p.walk, row, at);
    const char* source = p.source.start + at[0];
    char* target = p.out.start + at[2];
    if (p.ids.present()) {
        i64 id = load_integer(p.ids.dtype, p.ids.start + at[1]);
        if (id == -1 && p.scatters) return;
        if ((u64)id >= p.row_count) return report_bad_index(p);
        if (p.scatters) target += id * p.row_bytes;
        else source += id * p.row_bytes;
    }
    const u64 stride = p.source.strides[0];
    if (VECTORS) {
        float values[8];
        load_eight(FROM, source + 8 * part * stride, values);
        return store_eight(TO, target + 8 * part * p.out.strides[0], values);
    }
    target += part * p.out.strides[0];
#if ENCODES
    encode((u8*)target, [&](u32 i) { return load(FROM, source + (part * block_len(TO) + i) * stride); });
#else
    if (FROM == I32 || FROM == I64) {
        i64 value = load_integer(FROM, source + part * stride);
        if (TO == I64) *(i64*)target = value;
        else if (TO == I32) *(int*)target = max(min(value, 0x7fffffffll), -0x80000000ll);
        else store(TO, target, value);
        return;
    }
    float value = DECODES ? value_in_row(FROM, source, stride, part) : load(FROM, source + part * stride);
    if (TO == I64) *(i64*)target = value != value ? 0 : __float2ll_rz(value);
    else if (TO == I32) *(int*)target = value != value ? 0 : __float2int_rz(value);
    else store(TO, target, value);
#endif
}
