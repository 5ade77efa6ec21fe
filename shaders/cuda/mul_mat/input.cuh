// Reads the rows of x for the products on the tensor cores.
#pragma once
#include "math.cuh"
#include "packed.cuh"

// Values `first` to `first` + 7 of a row of `len`, with zeros past its end. With VECTORS, rows are
// whole, aligned runs of eight values, and x is f32.
DEVICE void read_run(const View& view, const char* row, u64 stride, u32 first, u32 len, float (&values)[8]) {
    if (VECTORS && first < len) return load_eight(F32, row + 4 * first, values);
    UNROLL for (int i = 0; i < 8; i++) {
        values[i] = !VECTORS && first + i < len ? load(view.dtype, row + (first + i) * stride) : 0;
    }
}

DEVICE void read_gains(const View& gain, u32 first, u32 len, float (&gains)[8]) {
    if (VECTORS && gain.dtype != F32 && first < len) load_eight(gain.dtype, gain.at(first), gains);
    else read_run(gain, gain.start, gain.strides[0], first, len, gains);
}

// Adds a run to the sum of squares, and multiplies it by its gains.
DEVICE void apply_gains(const float (&gains)[8], float (&values)[8], float& squares) {
    UNROLL for (int i = 0; i < 8; i++) squares += values[i] * values[i], values[i] *= gains[i];
}

DEVICE float peak_of(const float (&values)[8]) {
    float peak = 0;
    UNROLL for (int i = 0; i < 8; i++) peak = fmaxf(peak, fabsf(values[i]));
    return peak;
}

DEVICE void store_scaled(bool brain, char* at, float (&values)[8], float scale) {
    UNROLL for (int i = 0; i < 8; i++) values[i] *= scale;
    store_eight(brain ? BF16 : F16, at, values);
}
