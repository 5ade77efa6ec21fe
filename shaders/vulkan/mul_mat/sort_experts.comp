// Lists the slots (token * used + choice) of mul_mat_id by expert, and cuts the list into tiles.
//
// A workgroup serves one expert. If `before` slots go to lower experts, its slots start there, and
// its tiles at before / tile_n + expert, which leaves every expert room without a prefix sum. A
// tile is (expert, first slot, slots, 0), and may be empty.
#version 460
#extension GL_GOOGLE_include_directive : require

#define PUSHED_PARAMS uint64_t ids, tiles, slots; uint count, used, experts, token_pitch, id_step, tile_n;
#include "operand.glsl"

layout(constant_id = 0) const uint ID_TYPE = I32;

shared uint before, own, listed;

// A bad id counts as one past the last expert.
uint expert_of(uint slot) {
    uint64_t address = p.ids + uint64_t(slot / p.used) * p.token_pitch + uint64_t(slot % p.used) * p.id_step;
    uint id;
    return load_id(ID_TYPE, address, p.experts, id) ? id : p.experts;
}

void main() {
    uint expert = group_id(), thread = gl_LocalInvocationIndex;
    if (thread == 0) before = own = listed = 0;
    barrier();
    uvec2 counts = uvec2(0);
    for (uint slot = thread; slot < p.count; slot += THREADS) {
        uint id = expert_of(slot);
        counts += uvec2(id < expert, id == expert);
    }
    counts = subgroupAdd(counts);
    if (subgroupElect()) {
        atomicAdd(before, counts.x);
        atomicAdd(own, counts.y);
    }
    barrier();
    for (uint slot = thread; slot < p.count; slot += THREADS) {
        if (expert_of(slot) == expert) U32s(p.slots).at[before + atomicAdd(listed, 1)] = slot;
    }
    uint first = before / p.tile_n + expert;
    uint end = (expert + 1 == p.experts ? p.count : before + own) / p.tile_n + expert + 1;
    for (uint i = thread; first + i < end; i += THREADS) {
        uint done = min(i * p.tile_n, own);
        U32x4s(p.tiles).at[first + i] = uvec4(expert, before + done, min(own - done, p.tile_n), 0);
    }
}
