// Sort keys: a value's rank as an integer, then its index. No two in a row are equal, so any way of
// ordering them leaves equal values in index order.
#ifndef KEYS_GLSL
#define KEYS_GLSL

#include "math.glsl"

// Comes after every real key.
const uvec2 LAST_KEY = uvec2(~0u);

bool precedes(uvec2 a, uvec2 b) { return a.x < b.x || (a.x == b.x && a.y < b.y); }
uvec2 first_of(uvec2 a, uvec2 b) { return precedes(a, b) ? a : b; }

// NaN is the largest value, and the two zeros are equal.
uvec2 key_of(float value, uint index, bool descending) {
    uint rank = SIGN_BIT + uint(magnitude_bits(value) > 0x7f800000u ? 0x7fc00000 : ordinal(value));
    return uvec2(descending ? ~rank : rank, index);
}

float value_of_descending(uvec2 key) {
    uint rank = ~key.x;
    return uintBitsToFloat(rank < SIGN_BIT ? SIGN_BIT | SIGN_BIT - rank : rank - SIGN_BIT);
}

#endif
