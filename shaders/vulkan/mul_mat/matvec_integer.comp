// matvec.glsl with 8-bit dot products, for quantised weights. A piece is a unit.
//
// Each workgroup rounds x for itself, with a scale for every 16 values, which is cheaper than a
// barrier after a kernel that does it once.
#version 460
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_integer_dot_product : require
#include "mul_mat/matvec_input.glsl"

#define Piece PackedUnit
const uint PIECE_LEN = UNIT;
const bool ROWS_ARE_NEIGHBOURS = W_ACCESS == PACKED;
// Several columns take long enough to hide the loads of the next round.
const bool FETCHES_AHEAD = COLUMNS > 1 && W_ACCESS == PACKED;

// [column][piece][half]: 16 signed bytes.
shared ivec4 staged_codes[COLUMNS * CHUNK * 2];
// [column][piece]: the scales of the two halves, then their scaled sums.
shared vec4 staged_scales[COLUMNS * CHUNK];

Piece fetch_piece(Row weights, uint piece) { return FETCH_UNIT(W_ACCESS, weights, piece); }

// Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low byte.
int round_to_bytes(vec4 values, float factor) {
    uvec4 bytes = floatBitsToUint(fma(values, vec4(factor), vec4(12582912.0))) & 255;
    return int(bytes.x | bytes.y << 8 | bytes.z << 16 | bytes.w << 24);
}

void stage_part(uint at, mat2x4 low, mat2x4 high) {
    uint bits = max(largest_magnitude(low), largest_magnitude(high));
    float largest = uintBitsToFloat(max(bits, floatBitsToUint(1e-36)));
    float factor = 127 / largest, scale = largest * (1.0 / 127);
    ivec4 codes = ivec4(round_to_bytes(low[0], factor), round_to_bytes(low[1], factor),
                        round_to_bytes(high[0], factor), round_to_bytes(high[1], factor));
    int sum = 0;
    [[unroll]] for (uint i = 0; i < 4; i++) sum += dotPacked4x8EXT(codes[i], int(EACH_BYTE));
    staged_codes[at] = codes;
    staged_scales[at / 2][at % 2] = scale;
    staged_scales[at / 2][2 + at % 2] = scale * float(sum);
}

void stage_chunk(Row x, uint column, uint first, uint count, inout float squares) {
    const uint AT_ONCE = FETCHES_AHEAD ? 2 : 1;
    for (uint start = thread_id() % STAGERS; start < 2 * count; start += AT_ONCE * STAGERS) {
        mat2x4 values[2 * AT_ONCE];
        [[unroll]] for (uint i = 0; i < AT_ONCE; i++) {
            uint part = start + i * STAGERS, index = first * UNIT + 16 * min(part, 2 * count - 1);
            float own = 0;
            values[2 * i] = load_input(x, index, own);
            values[2 * i + 1] = load_input(x, index + 8, own);
            squares += i == 0 || part < 2 * count ? own : 0;
        }
        [[unroll]] for (uint i = 0; i < AT_ONCE; i++) {
            uint part = start + i * STAGERS;
            if (i == 0 || part < 2 * count) stage_part(column * CHUNK * 2 + part, values[2 * i], values[2 * i + 1]);
        }
    }
}

void add_piece(inout float sum, Piece weights, uint column, uint piece) {
    Scales scales = packed_scales(W_TYPE, weights);
    vec4 x = staged_scales[column * CHUNK + piece];
    vec2 products;
    [[unroll]] for (uint part = 0; part < 2; part++) {
        ivec4 codes = staged_codes[(column * CHUNK + piece) * 2 + part];
        int product = 0;
        [[unroll]] for (uint i = 0; i < 4; i++) {
            uint levels = code_levels(W_TYPE, packed_codes(W_TYPE, weights, 4 * part + i));
            product += dotPacked4x8EXT(int(levels), codes[i]);
        }
        products[part] = float(product);
    }
    float zero = format_of(W_TYPE).zero;
    if (W_TYPE == Q2_K || W_TYPE == Q3_K || W_TYPE == Q6_K) {
        vec2 unscaled = zero == 0 ? x.xy * products : fma(x.xy, products, -zero * x.zw);
        sum = fma(scales.scale.y, unscaled.y, fma(scales.scale.x, unscaled.x, sum));
        if (has_bias(W_TYPE)) sum = fma(-scales.bias.y, x.w, fma(-scales.bias.x, x.z, sum));
        return;
    }
    // Both halves of these units have one scale and one bias.
    float unscaled = zero == 0 ? x.x * products.x : fma(x.x, products.x, -zero * (x.z + x.w));
    sum = fma(scales.scale.x, fma(x.y, products.y, unscaled), sum);
    if (has_bias(W_TYPE)) sum = fma(-scales.bias.x, x.z + x.w, sum);
}

#include "mul_mat/matvec.glsl"
