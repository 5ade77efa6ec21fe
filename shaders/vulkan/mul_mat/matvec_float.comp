// matvec.glsl in f32 arithmetic, for weights of any dtype. A piece is 8 values.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "mul_mat/matvec_input.glsl"

#define Piece Eight
const uint PIECE_LEN = 8;
const bool ROWS_ARE_NEIGHBOURS = W_ACCESS == PACKED;
const bool FETCHES_AHEAD = false;

// [column][low or high four][piece], so that neighbouring pieces are in different banks.
shared vec4 staged[COLUMNS * 2 * CHUNK];

Piece fetch_piece(Row weights, uint piece) { return FETCH_EIGHT(W_TYPE, W_ACCESS, weights, piece * PIECE_LEN); }

void stage_chunk(Row x, uint column, uint first, uint count, inout float squares) {
    for (uint piece = thread_id() % STAGERS; piece < count; piece += STAGERS) {
        mat2x4 values = load_input(x, (first + piece) * PIECE_LEN, squares);
        staged[2 * column * CHUNK + piece] = values[0];
        staged[(2 * column + 1) * CHUNK + piece] = values[1];
    }
}

void add_piece(inout float sum, Piece weights, uint column, uint piece) {
    mat2x4 x = mat2x4(staged[2 * column * CHUNK + piece], staged[(2 * column + 1) * CHUNK + piece]);
    sum = add_dot(sum, widen(W_TYPE, W_ACCESS, weights), x);
}

#include "mul_mat/matvec.glsl"
