// Rewrites x for tensor_tiles.cu, by way of an `rms_norm` and its gain if there is one. A block
// takes a row, and each thread keeps KEPT runs of eight in registers between the two passes.
//
// The result is [K / 64][rows][64] 16-bit floats, so that a step of any tile is one piece of memory.
// Run c of row r is stored at c ^ (r % 8), as `wgmma` reads it. Each row has a scale.
#include "mul_mat/input.cuh"

// Applies the gain if there is one, and gives the run's peak.
DEVICE float apply_gain(const View& gain, u32 first, u32 len, float (&values)[8], float& squares) {
    if (gain.present()) {
        float gains[8];
        read_gains(gain, first, len, gains);
        apply_gains(gains, values, squares);
    }
    return peak_of(values);
}

DEVICE void run(const Params& p) {
    await_inputs(p);
    int place = p.places ? ((const int*)p.places)[blockIdx.x] : blockIdx.x;
    if (place < 0) return;
    const char* row = p.x.at(blockIdx.x / p.used, blockIdx.x % p.used);
    const u32 own = 8 * threadIdx.x, stride = 8 * blockDim.x;
    float kept[KEPT][8], squares = 0, peak = 0;
    UNROLL for (int i = 0; i < KEPT; i++) read_run(p.x, row, p.x.strides[2], own + i * stride, p.k, kept[i]);
    UNROLL for (int i = 0; i < KEPT; i++) {
        peak = fmaxf(peak, apply_gain(p.gain, own + i * stride, p.k, kept[i], squares));
    }
    auto read = [&](u32 at, float (&values)[8]) {
        read_run(p.x, row, p.x.strides[2], at, p.k, values);
        return apply_gain(p.gain, at, p.k, values, squares);
    };
    float values[8];
    const bool reads_twice = !p.brain || p.gain.present();
    for (u32 at = own + KEPT * stride; reads_twice && at < p.k; at += stride) peak = fmaxf(peak, read(at, values));

    // bf16 has f32's range.
    float scale = p.brain ? 1 : fitting_scale(across_block(peak, 0.0f, Greatest()));
    float norm = p.gain.present() ? rsqrtf(across_block(squares, 0.0f, Sum()) / p.k + p.eps) : 1;
    if (threadIdx.x == 0) ((float*)p.scales)[place] = norm * inverse_scale(scale);
    auto write = [&](u32 at, float (&values)[8]) {
        char* line = p.out + ((u64)(at / 64) * p.rows + place) * 128;
        if (at < p.padded_k) store_scaled(p.brain, line + ((at / 8 ^ place) & 7) * 16, values, scale);
    };
    UNROLL for (int i = 0; i < KEPT; i++) write(own + i * stride, kept[i]);
    for (u32 first = own + KEPT * stride; first < p.padded_k; first += KEPT * stride) {
        UNROLL for (int i = 0; i < KEPT; i++) read(first + i * stride, kept[i]);
        UNROLL for (int i = 0; i < KEPT; i++) write(first + i * stride, kept[i]);
    }
}
