// The angle by which rope turns a pair. An f32 angle is off by 0.004 at position 100,000, so it is
// kept twofold until its whole turns are gone.
#ifndef ROPE_GLSL
#define ROPE_GLSL

#include "math.glsl"
#include "twofold.glsl"

// The cosine and the sine. `frequencies` holds two twofold numbers, which kernels/rope.rs works
// out: the turns of pair 0 for each position, and the ratio between one pair's and the next's.
vec2 rope_cos_sin(vec4 frequencies, uint pair, int64_t position, float factor) {
    vec2 turns = frequencies.xy, power = frequencies.zw;
    for (uint bits = pair; bits != 0; bits >>= 1) {
        if ((bits & 1) != 0) turns = twofold_product(turns, power);
        power = twofold_product(power, power);
    }
    turns = twofold_product(twofold_quotient(turns, factor), twofold_of(position));
    precise vec2 fractions = turns - roundEven(turns);
    float quarters = roundEven(4 * (fractions.x + fractions.y));
    precise float rest = (fractions.x - 0.25 * quarters) + fractions.y;
    return cos_sin_reduced(uint(int(quarters)), rest * TAU);
}

vec2 rotated(vec2 pair, vec2 cos_sin) {
    return vec2(pair.x * cos_sin.x - pair.y * cos_sin.y, pair.x * cos_sin.y + pair.y * cos_sin.x);
}

#endif
