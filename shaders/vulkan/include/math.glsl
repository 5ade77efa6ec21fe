// Elementary functions that are good to a few ulps on any driver, tails, infinities and NaN too.
//
// Vulkan bounds the error of exp2 only near 0, and of log, sin and cos only loosely, so these
// reduce their own ranges. None relies on `fma` being fused.
#ifndef MATH_GLSL
#define MATH_GLSL

#include "common.glsl"

// A shader whose results have 16 bits may define this as true: the driver's exp and log are
// then enough, away from where they cancel.
#ifndef NARROW_RESULTS
#define NARROW_RESULTS false
#endif

#define NAN uintBitsToFloat(0x7fc00000u)

const uint SIGN_BIT = 0x80000000u;
const float LOG2_E = 1.44269504, TAU = 6.28318531;
// ln 2 in two parts; the first times any exponent is exact.
const float LN2_HIGH = 0.693359375, LN2_LOW = -2.12194440e-4;

uint magnitude_bits(float x) { return floatBitsToUint(x) & ~SIGN_BIT; }
bool is_finite(float x) { return magnitude_bits(x) < 0x7f800000u; }
float negated(float x) { return uintBitsToFloat(floatBitsToUint(x) ^ SIGN_BIT); }

// `magnitude`, which is not negative, with the sign of x.
float with_sign(float magnitude, float x) {
    return uintBitsToFloat(floatBitsToUint(magnitude) | floatBitsToUint(x) & SIGN_BIT);
}

// Orders as x does, also where the device takes subnormals for zeros.
int ordinal(float x) {
    return floatBitsToInt(x) < 0 ? -int(magnitude_bits(x)) : floatBitsToInt(x);
}

// These give NaN if either is, and b if they are equal.
float larger(float a, float b) { return isnan(a) || !isnan(b) && ordinal(a) > ordinal(b) ? a : b; }
float smaller(float a, float b) { return isnan(a) || !isnan(b) && ordinal(a) < ordinal(b) ? a : b; }

float round_away(float x) {
    float whole = trunc(x);
    return abs(x - whole) >= 0.5 ? whole + with_sign(1, x) : whole;
}

// Vulkan's division is undefined for a divisor past 2^126.
float divide(float a, float b) {
    precise vec2 scaled = vec2(a, b) * (abs(b) > 8e37 ? 0.25 : 1.0);
    return scaled.x / scaled.y;
}

float power_of_two(int n) { return intBitsToFloat(n + 127 << 23); }

float exp_of(float x) {
    if (NARROW_RESULTS) return exp(x);
    float bounded = clamp(x, -104.0, 89.0), n = roundEven(bounded * LOG2_E);
    precise float rest = fma(n, -LN2_LOW, fma(n, -LN2_HIGH, bounded));
    // 2^n in two factors, so that the result overflows and underflows as it should.
    int half_n = int(n) >> 1;
    precise float result = exp2(rest * LOG2_E) * power_of_two(half_n);
    result *= power_of_two(int(n) - half_n);
    return isnan(x) ? x : result;
}

float exp_minus_one(float x) {
    if (NARROW_RESULTS) {
        float series = (((1.0 / 120 * x + 1.0 / 24) * x + 1.0 / 6) * x + 0.5) * x + 1;
        return abs(x) < 0.2 ? series * x : exp(x) - 1;
    }
    float series = 1.0 / 40320;
    const float TERMS[] = {1.0 / 5040, 1.0 / 720, 1.0 / 120, 1.0 / 24, 1.0 / 6, 0.5, 1.0};
    [[unroll]] for (uint i = 0; i < TERMS.length(); i++) series = series * x + TERMS[i];
    return abs(x) < 0.5 ? series * x : exp_of(x) - 1;
}

// log(1 + t) for t from -1/2 to 1, as 2 atanh(t / (2 + t)).
float log_one_plus(float t) {
    if (NARROW_RESULTS) return abs(t) < 1.0 / 64 ? ((1.0 / 3 * t - 0.5) * t + 1) * t : log(1 + t);
    float s = t / (2 + t), square = s * s, series = 2.0 / 13;
    [[unroll]] for (int odd = 11; odd > 0; odd -= 2) series = series * square + 2.0 / odd;
    return series * s;
}

float log_of(float x) {
    int bits = floatBitsToInt(x);
    bool subnormal = bits < 0x00800000;
    // x = 2^exponent * mantissa, with the mantissa between the square roots of 1/2 and of 2.
    int normal = subnormal ? floatBitsToInt(float(bits)) : bits;
    int shift = normal - 0x3f3504f3 >> 23;
    float mantissa = intBitsToFloat(normal - (shift << 23));
    float exponent = float(subnormal ? shift - 149 : shift);
    float result = exponent * LN2_HIGH + (exponent * LN2_LOW + log_one_plus(mantissa - 1));
    return magnitude_bits(x) == 0 ? -INFINITY : bits < 0 ? NAN : is_finite(x) ? result : x;
}

float tanh_of(float x) {
    float grown = exp_minus_one(2 * abs(x));
    return with_sign(abs(x) > 10 ? 1.0 : grown / (grown + 2), x);
}

// The cosine and sine of `quarters` right angles plus `rest`, which is within half of one.
vec2 cos_sin_reduced(uint quarters, float rest) {
    float square = rest * rest;
    vec2 series = vec2(-1.0 / 3628800, 1.0 / 362880) * square + vec2(1.0 / 40320, -1.0 / 5040);
    series = (series * square + vec2(-1.0 / 720, 1.0 / 120)) * square + vec2(1.0 / 24, -1.0 / 6);
    vec2 near = vec2((series.x * square - 0.5) * square + 1, (series.y * square + 1) * rest);
    if ((quarters & 1) != 0) near = vec2(-near.y, near.x);
    return (quarters & 2) != 0 ? -near : near;
}

// The fraction of a turn in x radians, in units of 2^-64, for x of at least 2^-9. With x = m * 2^e,
// only 64 bits of 1 / 2pi matter: those above them make whole turns.
uint64_t fraction_of_turn(float x) {
    const uint64_t HIGH = 0x28be60dbul, MIDDLE = 0x9391054a7f09d5f4ul, LOW = 0x7d4d377036d8a566ul;
    uint bits = floatBitsToUint(x), skipped = (bits >> 23 & 255) - 118, shift = skipped % 64;
    uint64_t first = skipped < 64 ? HIGH : skipped < 128 ? MIDDLE : LOW;
    uint64_t second = skipped < 64 ? MIDDLE : skipped < 128 ? LOW : 0x4f10e41000000000ul;
    uint64_t window = first << shift | second >> 1 >> 63 - shift;
    uint64_t fraction = window * (bits & 0x7fffff | 0x800000);
    return x < 0 ? -fraction : fraction;
}

vec2 cos_sin(float x) {
    // A right angle in three parts; the first two times a count below 2^12 are exact.
    const vec3 RIGHT_ANGLE = vec3(1.5703125, 4.837512969970703e-4, 7.549789954891882e-8);
    float count = roundEven(x * (4 / TAU));
    uint quarters = uint(int(count));
    precise float rest =
        fma(-count, RIGHT_ANGLE.z, fma(-count, RIGHT_ANGLE.y, fma(-count, RIGHT_ANGLE.x, x)));
    [[dont_flatten]] if (abs(x) > 4096) {
        uint64_t fraction = fraction_of_turn(x);
        quarters = uint(fraction + (1ul << 61) >> 62);
        rest = is_finite(x) ? float(int64_t(fraction << 2)) * (TAU * power_of_two(-66)) : NAN;
    }
    return cos_sin_reduced(quarters, rest);
}

// sin(x + pi * phase) for an f16 x and a phase of 0 or 1/2, by one polynomial over half a turn.
float short_sine(float x, float phase) {
    // Pi in parts; all but the last, times a count of 16 bits, are exact.
    const vec4 PI = vec4(3.140625, 9.6893310546875e-4, -1.2814998626708984e-6, 1.9841871593610883e-9);
    float whole = roundEven(x * (2 / TAU) + phase), count = whole - phase;
    precise float rest = fma(-count, PI.w, fma(-count, PI.z, fma(-count, PI.y, fma(-count, PI.x, x))));
    // Adding 1.5 * 2^23 leaves an integer's parity in the lowest bit.
    rest = uintBitsToFloat(floatBitsToUint(rest) ^ floatBitsToUint(whole + 12582912.0) << 31);
    float square = rest * rest;
    float series = ((2.60547303e-6 * square - 1.98094713e-4) * square + 0.00833306457) * square - 0.166666595;
    return rest + rest * square * series;
}

#endif
