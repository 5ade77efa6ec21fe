// Groups the choices of `mul_mat_id` by expert, in one block. Each expert's rows start at a
// multiple of 8. It writes each choice's place, the choice at each place, and a list of tiles:
// (expert, first place, rows), with no rows in those that are left over.
#include "common.cuh"

DEVICE void run(const Params& p) {
    u32 *counts = (u32*)dynamic_shared(), *starts = counts + p.experts;
    int *places = (int*)p.places, *choices = (int*)p.choices;
    uint4* tiles = (uint4*)p.tiles;
    for (u32 e = threadIdx.x; e < p.experts; e += blockDim.x) counts[e] = 0;
    await_inputs(p);
    for (u32 i = threadIdx.x; i < p.tile_count; i += blockDim.x) tiles[i] = {0, 0, 0, 0};
    __syncthreads();
    for (u32 i = threadIdx.x; i < p.count; i += blockDim.x) {
        u64 id = p.ids.integer(i / p.used, i % p.used);
        if (id >= p.experts) report_bad_index(p);
        places[i] = id < p.experts ? (int)atomicAdd(counts + id, 1) : -1;
    }
    __syncthreads();
    for (u32 e = threadIdx.x; e < p.experts; e += blockDim.x) {
        u32 start = 0, tile = 0;
        for (u32 before = 0; before < e; before++) {
            start += (counts[before] + 7) / 8 * 8;
            tile += (counts[before] + TILE_N - 1) / TILE_N;
        }
        starts[e] = start;
        for (u32 done = 0; done < counts[e]; done += TILE_N) {
            tiles[tile++] = {e, start + done, min(counts[e] - done, (u32)TILE_N), 0};
        }
    }
    __syncthreads();
    for (u32 i = threadIdx.x; i < p.count; i += blockDim.x) {
        if (places[i] < 0) continue;
        places[i] += starts[p.ids.integer(i / p.used, i % p.used)];
        choices[places[i]] = i;
    }
}
