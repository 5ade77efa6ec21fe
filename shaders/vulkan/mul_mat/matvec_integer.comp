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

// Both are [column][piece][half]. A half has 16 signed bytes, their scale, and their scaled sum.
shared ivec4 staged_codes[COLUMNS * CHUNK * 2];
shared vec2 staged_scales[COLUMNS * CHUNK * 2];

Piece fetch_piece(Row weights, uint piece) { return FETCH_UNIT(W_ACCESS, weights, piece); }

// Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low byte.
int round_to_bytes(vec4 values, float factor) {
    uvec4 bytes = floatBitsToUint(fma(values, vec4(factor), vec4(12582912.0))) & 255;
    return int(bytes.x | bytes.y << 8 | bytes.z << 16 | bytes.w << 24);
}

void stage_chunk(Row x, uint column, uint first, uint count, inout float squares) {
    for (uint part = thread_id() % STAGERS; part < 2 * count; part += STAGERS) {
        uint index = first * UNIT + 16 * part;
        mat2x4 low = load_input(x, index, squares), high = load_input(x, index + 8, squares);
        uint bits = max(largest_magnitude(low), largest_magnitude(high));
        float largest = uintBitsToFloat(max(bits, floatBitsToUint(1e-36)));
        float factor = 127 / largest, scale = largest * (1.0 / 127);
        ivec4 codes = ivec4(round_to_bytes(low[0], factor), round_to_bytes(low[1], factor),
                            round_to_bytes(high[0], factor), round_to_bytes(high[1], factor));
        int sum = 0;
        [[unroll]] for (uint i = 0; i < 4; i++) sum += dotPacked4x8EXT(codes[i], int(EACH_BYTE));
        staged_codes[column * CHUNK * 2 + part] = codes;
        staged_scales[column * CHUNK * 2 + part] = vec2(scale, scale * float(sum));
    }
}

void add_piece(inout float sum, Piece weights, uint column, uint piece) {
    Scales scales = packed_scales(W_TYPE, weights);
    uint zero = format_of(W_TYPE).zero;
    [[unroll]] for (uint part = 0; part < 2; part++) {
        ivec4 codes = staged_codes[(column * CHUNK + piece) * 2 + part];
        vec2 x = staged_scales[(column * CHUNK + piece) * 2 + part];
        int product = 0;
        [[unroll]] for (uint i = 0; i < 4; i++) {
            uint levels = code_levels(W_TYPE, packed_codes(W_TYPE, weights, 4 * part + i));
            product += dotPacked4x8EXT(int(levels), codes[i]);
        }
        float unscaled = x.x * float(product);
        if (zero != 0) unscaled -= float(zero) * x.y;
        sum = fma(scales.scale[part], unscaled, sum);
        if (has_bias(W_TYPE)) sum = fma(-scales.bias[part], x.y, sum);
    }
}

#include "mul_mat/matvec.glsl"
