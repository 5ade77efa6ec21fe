// What the tiers of flash_attn_back share. A workgroup *holds* a block of ROWS records of one key
// head, and passes the OTHERS that they meet through shared memory, a tile at a time: queries pass
// their keys, for dq; keys pass their queries, for dk and dv. Both are the same work:
//
//     score = first row . other's first row        weight = exp(score - lse)
//     pull = second row . other's second row       slope = weight * (pull - delta)
//     first sums += slope * other's first row      second sums += weight * other's second row
//
// Nothing of size T x S is stored, and each result has one writer. Tiles before the first that the
// ranges reach, and after the last, are skipped.
#include "flash_attn_back/records.glsl"

layout(constant_id = 2) const bool HOLDS_KEYS = false;
layout(constant_id = 3) const uint ROWS = 64;
layout(constant_id = 4) const uint OTHERS = 32;
layout(constant_id = 5) const uint MASK = ABSENT;
layout(constant_id = 6) const bool CAPS_SCORES = false;

PARAMS {
    uint64_t held, others, mask, results[2];
    uint lens[2];
    // Of the held records and of the others, in one key head.
    uint count, padded, other_count, other_padded;
    uint key_heads, ratio, mask_pitch, mask_step;
    float scale, softcap;
} p;

const uint FETCHES = (OTHERS * RECORD + THREADS - 1) / THREADS;

shared uvec4 others[OTHERS * RECORD];
// The hull of the others that some held record meets.
shared uint any_first, any_end;

uint key_head, first_held;
uvec4 fetched[FETCHES];

U32x4s held_record(uint row) { return U32x4s(record_address(p.held, p.padded, key_head, first_held + row)); }
U32x4s other_record(uint index) { return U32x4s(record_address(p.others, p.other_padded, key_head, index)); }

Note held_note(uint row) { return note_of(held_record(row).at[NOTE], held_record(row).at[NOTE + 1]); }
Note staged_note(uint other) { return note_of(others[other * RECORD + NOTE], others[other * RECORD + NOTE + 1]); }

// Finds this workgroup's block and its hull, and returns where its first tile starts.
uint start_block() {
    // In a causal sequence the first keys and the last queries have the most work, so they go first.
    uint block = group_id() / p.key_heads;
    key_head = group_id() % p.key_heads;
    first_held = (HOLDS_KEYS ? block : ceil_div(p.count, ROWS) - 1 - block) * ROWS;
    if (thread_id() == 0) {
        any_first = p.other_count;
        any_end = 0;
    }
    barrier();
    uvec2 hull = uvec2(p.other_count, 0);
    if (HOLDS_KEYS) {
        const uint AT_ONCE = 8;
        for (uint first = thread_id() * p.ratio; first < p.other_count; first += AT_ONCE * THREADS * p.ratio) {
            [[unroll]] for (uint i = 0; i < AT_ONCE; i++) {
                uint query = min(first + i * THREADS * p.ratio, p.other_count - p.ratio);
                uvec2 range = other_record(query).at[NOTE + 1].xy;
                bool meets = max(range.x, first_held) < min(range.y, first_held + ROWS);
                hull = meets ? uvec2(min(hull.x, query), max(hull.y, query + p.ratio)) : hull;
            }
        }
    } else {
        Note query = held_note(thread_id() % ROWS);
        if (query.first_key < query.end_key) hull = uvec2(query.first_key, query.end_key);
    }
    hull = uvec2(subgroupMin(hull.x), subgroupMax(hull.y));
    if (subgroupElect()) {
        atomicMin(any_first, hull.x);
        atomicMax(any_end, hull.y);
    }
    barrier();
    return any_first / OTHERS * OTHERS;
}

// Starts the tile from `first` on its way into registers.
void fetch(uint first) {
    [[unroll]] for (uint i = 0; i < FETCHES; i++) fetched[i] = other_record(first).at[min(i * THREADS + thread_id(), OTHERS * RECORD - 1)];
}

void stash() {
    [[unroll]] for (uint i = 0; i < FETCHES; i++) {
        if (i * THREADS + thread_id() < OTHERS * RECORD) others[i * THREADS + thread_id()] = fetched[i];
    }
}

// The slope and the weight of a held record and another, each times the scale of the other's row
// that it is for. `dots` are those of their two rows as stored.
vec2 slope_and_weight(Note held, uint row, Note other, uint index, vec2 dots) {
    Note query = HOLDS_KEYS ? other : held;
    uint key = HOLDS_KEYS ? first_held + row : index;
    bool sees = key - query.first_key < query.end_key - query.first_key;
    float score = dots.x * (held.scales.x * p.scale) * other.scales.x, slope = p.scale;
    if (CAPS_SCORES) {
        float squashed = tanh_of(score / p.softcap);
        score = p.softcap * squashed;
        slope *= 1 - squashed * squashed;
    }
    if (MASK != ABSENT) {
        uint64_t offset = uint64_t(query.token) * p.mask_pitch + uint64_t(key) * p.mask_step;
        float bias = load_float(MASK, p.mask + (sees ? offset : 0));
        sees = sees && bias != -INFINITY;
        score += bias;
    }
    float weight = exp_of(score - query.lse);
    slope *= weight * (dots.y * held.scales.y * other.scales.y - query.delta);
    return sees ? vec2(slope, weight) * other.scales : vec2(0);
}

// Stores a held record's first or second sums from `column` on.
void store_sums(uint which, uint row, uint column, vec4 sums) {
    uint index = first_held + row, len = p.lens[which], ratio = HOLDS_KEYS ? 1 : p.ratio;
    if (index >= p.count || column >= len) return;
    uint64_t result = (uint64_t(index / ratio) * p.key_heads + key_head) * ratio + index % ratio;
    uint64_t target = p.results[which] + 4 * (result * len + column);
    if (len % 4 == 0) {
        F32x4s(target).at[0] = sums;
        return;
    }
    [[unroll]] for (uint i = 0; i < 4; i++) {
        if (column + i < len) F32s(target).at[i] = sums[i];
    }
}
