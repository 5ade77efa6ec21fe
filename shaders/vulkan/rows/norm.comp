// Normalises each row, and multiplies it by a gain if there is one. `attr` is eps.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "rows.glsl"

const uint CENTRED = 0, RMS = 1, L2 = 2;
layout(constant_id = 5) const uint KIND = RMS;

// Of some values: their mean, as a first guess and its correction, and the sum of their squared
// distances from it. The mean is 0 unless CENTRED.
struct Spread { float guess, correction, squares; };

Spread corrected(float guess, vec2 sum_and_squares, float count) {
    if (KIND != CENTRED) return Spread(0, 0, team_sum(sum_and_squares.y));
    vec2 sums = team_sum(sum_and_squares);
    float correction = sums.x / count, squares = sums.y - sums.x * correction;
    return Spread(guess, correction, squares < 0 ? 0.0 : squares);
}

Spread spread_of_part() {
    float count = float(end - begin), guess = KIND == CENTRED ? part_sum() / count : 0.0;
    vec2 sums = vec2(0);
    FOR_QUADS(i) {
        vec4 distances = within(i, KIND == CENTRED ? load_x(i) - guess : load_x(i));
        sums += vec2(sum_of(distances), dot(distances, distances));
    }
    return corrected(guess, sums, count);
}

// A partial holds a part's mean and its squares.
Spread spread_of_row() {
    float shift = KIND == CENTRED ? partial(0).x : 0.0;
    vec2 sums = vec2(0);
    FOR_PARTS(i) {
        float count = float(min(p.part_len, p.len - i * p.part_len));
        float distance = partial(i).x - shift;
        sums += vec2(count * distance, partial(i).y + count * distance * distance);
    }
    return corrected(shift, sums, float(p.len));
}

void main() {
    if (!find_part()) return;
    // The gain comes from far memory, so its first quad is asked for before the sums.
    uint first = begin + 4 * member_id();
    vec4 gain = OTHER != ABSENT && PHASE != MEASURE && first < end ? load_other(first) : vec4(1);
    Spread spread = PHASE == APPLY ? spread_of_row() : spread_of_part();
    if (PHASE == MEASURE) {
        store_partial(vec2(spread.guess + spread.correction, spread.squares));
        return;
    }
    float scale = KIND == L2 ? 1 / larger(sqrt(spread.squares), p.attr)
                             : inversesqrt(spread.squares / float(p.len) + p.attr);
    FOR_QUADS(i) {
        precise vec4 quad = load_x(i);
        if (KIND == CENTRED) quad = (quad - spread.guess) - spread.correction;
        if (OTHER != ABSENT && i != first) gain = load_other(i);
        store_y(i, quad * scale * gain);
    }
}
