// What the two sorting shaders share. Each cuts a row of `len` entries into runs of `run`, and
// writes the first `keep` of each run in order, one run after another.
#ifndef SORT_GLSL
#define SORT_GLSL

#define PUSHED_PARAMS View x, y; Walk walk; uint len, run, keep, descending, is_last;
#include "quads.glsl"
#include "keys.glsl"

uvec2 load_key(Row row, uint index) { return U32x2s(address_in(row, index)).at[0]; }

// The last pass writes indices, and the others whole keys.
void store_ranked(Row row, uint run_index, uint rank, uvec2 key) {
    if (rank >= p.keep) return;
    uint64_t address = address_in(row, run_index * p.keep + rank);
    if (p.is_last != 0) U32s(address).at[0] = key.y;
    else U32x2s(address).at[0] = key;
}

#endif
