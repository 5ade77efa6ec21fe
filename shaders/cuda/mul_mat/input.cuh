// Reads the rows of x for the products on the tensor cores.
#pragma once
#include "packed.cuh"

// Values `first` to `first` + 7 of a row of `len`, with zeros past its end. With VECTORS, rows are
// whole, aligned runs of eight f32 values.
DEVICE void read_run(const View& view, const char* row, u64 stride, u32 first, u32 len, float (&values)[8]) {
    if (VECTORS && first < len) return load_eight(F32, row + 4 * first, values);
    UNROLL for (int i = 0; i < 8; i++) {
        values[i] = !VECTORS && first + i < len ? load(view.dtype, row + (first + i) * stride) : 0;
    }
}

// Adds a run to the sum of squares, multiplies it by the gain if there is one, and gives its peak.
DEVICE float apply_gain(const View& gain, u32 first, u32 len, float (&values)[8], float& squares) {
    if (gain.present()) {
        float gains[8];
        read_run(gain, gain.start, gain.strides[0], first, len, gains);
        UNROLL for (int i = 0; i < 8; i++) squares += values[i] * values[i], values[i] *= gains[i];
    }
    float peak = 0;
    UNROLL for (int i = 0; i < 8; i++) peak = fmaxf(peak, fabsf(values[i]));
    return peak;
}

DEVICE void store_scaled(bool brain, char* at, float (&values)[8], float scale) {
    UNROLL for (int i = 0; i < 8; i++) values[i] *= scale;
    store_eight(brain ? BF16 : F16, at, values);
}
