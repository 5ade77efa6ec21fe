// The `ranges` of attention.
#pragma once
#include "common.cuh"

// The keys that a token sees. A bad range is reported, and is empty.
DEVICE uint2 range_of(const Params& p, u32 token) {
    if (!p.ranges.present()) return {0, p.keys};
    u64 first = p.ranges.integer(token, 0), end = p.ranges.integer(token, 1);
    if (first <= p.keys && end <= p.keys) return {(u32)first, (u32)end};
    report_bad_index(p);
    return {0, 0};
}
