// Merges the two sorted halves of each run. A thread takes one key: its rank is its place in its
// own half, plus the number of keys before it in the other.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "sort.glsl"

void main() {
    uvec4 at;
    if (!thread_point(p.walk, at)) return;
    Row x = row_of(p.x, at);
    uint half_run = p.run / 2, own_half = at.x / half_run;
    uint start = min((own_half ^ 1) * half_run, p.len);
    uvec2 key = load_key(x, at.x);
    uint low = 0, high = min(half_run, p.len - start);
    while (low < high) {
        uint middle = (low + high) / 2;
        if (precedes(load_key(x, start + middle), key)) low = middle + 1;
        else high = middle;
    }
    store_ranked(row_of(p.y, at), own_half / 2, at.x % half_run + low, key);
}
