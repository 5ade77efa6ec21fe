// One pass of a sort. It cuts each row of `len` entries into runs, and keeps the first `keep` keys
// of each, in order. Entries are values in the first pass and keys after it; the last writes indices.
#include "math.cuh"

DEVICE void put(const Params& p, u64 row, u64 place, u64 key) {
    if (p.is_last) ((u32*)p.out)[row * p.kept + place] = key;
    else ((u64*)p.out)[row * p.kept + place] = key;
}

// Each half of a run is in order already. A thread finds one key's place among the other half.
DEVICE void merge(const Params& p) {
    u64 row = thread_number(), index = peel(row, p.len);
    if (row >= p.walk.steps) return;
    const u64 *keys = (const u64*)p.x.start + row * p.len, half = p.run / 2, key = keys[index];
    const u64 first = min((index / half ^ 1) * half, p.len);
    u64 low = first, high = min(first + half, p.len);
    while (low < high) {
        u64 middle = (low + high) / 2;
        if (keys[middle] < key) low = middle + 1;
        else high = middle;
    }
    u64 place = index % half + low - first;
    if (place < p.keep) put(p, row, index / p.run * p.keep + place, key);
}

// A block sorts a run in shared memory, by a bitonic network.
DEVICE void sort(const Params& p) {
    u64* keys = (u64*)dynamic_shared();
    u64 row = blockIdx.x, run = peel(row, (p.len + p.run - 1) / p.run), at[1];
    locate(p.walk, row, at);
    const u32 size = p.run, count = min(p.run, p.len - run * p.run);
    for (u32 i = threadIdx.x; i < size; i += blockDim.x) {
        u64 index = run * size + i;
        keys[i] = i >= count ? ~0ull
                  : p.x.dtype == I64 ? ((const u64*)p.x.start)[row * p.len + index]
                  : sort_key(load(p.x.dtype, p.x.at(index) + at[0]), index, p.descending);
    }
    for (u32 span = 2; span <= size; span *= 2) {
        for (u32 gap = span / 2; gap > 0; gap /= 2) {
            __syncthreads();
            u32 low = 2 * threadIdx.x - (threadIdx.x & (gap - 1));
            if (low >= size) continue;
            u64 a = keys[low], b = keys[low + gap];
            if ((a > b) == !(low & span)) keys[low] = b, keys[low + gap] = a;
        }
    }
    __syncthreads();
    for (u32 i = threadIdx.x; i < min((u64)count, p.keep); i += blockDim.x) {
        put(p, row, run * p.keep + i, keys[i]);
    }
}

DEVICE void run(const Params& p) {
    await_inputs(p);
    MERGES ? merge(p) : sort(p);
}
