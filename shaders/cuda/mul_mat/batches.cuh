// Batches that broadcast by division.
#pragma once
#include "blocks.cuh"

// Moves w and x to the matrices that one batch of the result reads.
DEVICE void find_batch(const Params& p, u64 batch, const char*& w, const char*& x) {
    _Pragma("unroll 1") for (u32 i = 0; i < p.batch_rank; i++) {
        u64 index = peel(batch, p.batch_axes[i].extent);
        x += index * p.batch_axes[i].x_stride;
        peel(index, p.batch_axes[i].ratio);
        w += index * p.batch_axes[i].w_stride;
    }
}
