// What the three tiers of the tiled product share: their parameters, and which tile is whose.
//
//     out[n][m] = sum over k of x[n][k] * w[m][k]
//
// A workgroup computes TILE_N x TILE_M results of one batch, over one split of K. Tiles that share
// rows of w are neighbours, so that w crosses the memory bus once. With experts, a tile's rows of
// x are those that sort_experts.comp listed for it.
#include "operand.glsl"

layout(constant_id = 0) const uint W_TYPE = F16;
layout(constant_id = 1) const uint W_ACCESS = VECTORS;
layout(constant_id = 2) const uint TILE_M = 64;
layout(constant_id = 3) const uint TILE_N = 64;

// Pitches and steps are in bytes, but for the addend's.
struct BatchAxis { uint64_t w_pitch, x_pitch; uint extent, ratio; };

PARAMS {
    uint64_t w, x, out_rows, addend, expert_tiles, slots;
    uint m, n, k, w_pitch, w_step, x_pitch, x_step, addend_pitch;
    uint n_tiles, batches, split_len, batch_rank, addend_expert_pitch, x_form;
    // The innermost first. With experts, the first has the pitches of an expert and of a token,
    // and the experts for each token.
    BatchAxis batch_axes[6];
#ifdef MORE_PARAMS
    MORE_PARAMS
#endif
} p;

bool has_experts() { return p.slots != 0; }
bool has_addend() { return p.addend != 0; }

struct Tile {
    uint64_t w, x, out_rows, addend;  // of the batch
    uint first_m, first_n;
    uint rows;  // of x; the rest of the tile is outside the result
    uint first_k, end_k;
} tile;

// Sets `tile`, and says whether it has any rows.
bool find_tile() {
    uint m_tiles = ceil_div(p.m, TILE_M), index = group_id();
    uint n_tile = index % p.n_tiles, m_tile = index / p.n_tiles % m_tiles;
    uint result = index / p.n_tiles / m_tiles, batch = result % p.batches, split = result / p.batches;
    tile.w = p.w;
    tile.x = p.x;
    tile.out_rows = p.out_rows + 4 * uint64_t(result) * p.n * p.m;
    tile.addend = p.addend + 4 * uint64_t(batch) * p.n * p.addend_pitch;
    tile.first_m = m_tile * TILE_M;
    tile.first_k = split * p.split_len;
    tile.end_k = min(p.k, tile.first_k + p.split_len);
    if (has_experts()) {
        uvec4 entry = U32x4s(p.expert_tiles).at[n_tile];
        tile.w += entry.x * p.batch_axes[0].w_pitch;
        tile.addend += 4 * uint64_t(entry.x) * p.addend_expert_pitch;
        tile.first_n = entry.y;
        tile.rows = entry.z;
        return tile.rows > 0;
    }
    for (uint axis = 0; axis < p.batch_rank; axis++) {
        BatchAxis along = p.batch_axes[axis];
        tile.w += batch % along.extent / along.ratio * along.w_pitch;
        tile.x += batch % along.extent * along.x_pitch;
        batch /= along.extent;
    }
    tile.first_n = n_tile * TILE_N;
    tile.rows = min(TILE_N, p.n - tile.first_n);
    return true;
}

// The row of the result for a row of the tile. Rows outside the result repeat the last.
uint result_row(uint row) {
    uint index = tile.first_n + min(row, tile.rows - 1);
    return word_or(p.slots, index, index);
}

// The bytes from `tile.x` to the row of x that gives row `result` of the result.
uint64_t x_offset(uint result) {
    if (!has_experts()) return uint64_t(result) * p.x_pitch;
    uint used = p.batch_axes[0].extent;
    return result / used * p.batch_axes[0].x_pitch + uint64_t(result % used) * p.x_pitch;
}

// A row of the tile's part of w. Rows outside the matrix repeat the last.
Row w_row(uint row) {
    return row_of(W_TYPE, W_ACCESS, tile.w, p.w_pitch, min(tile.first_m + row, p.m - 1), p.k, p.w_step);
}

void store_result(uint result, uint m, float value) {
    if (m >= p.m) return;
    if (has_addend()) value += F32s(tile.addend + 4 * (uint64_t(result) * p.addend_pitch + m)).at[0];
    F32s(tile.out_rows + 4 * (uint64_t(result) * p.m + m)).at[0] = value;
}
