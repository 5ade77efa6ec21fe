// Moves one WORD at each step: from the source, or where there is none, from `pattern`.
#include "common.cuh"

DEVICE void run(const Params& p) {
    await_inputs(p);
    if (thread_number() >= p.walk.steps) return;
    u64 at[2];
    locate(p.walk, thread_number(), at);
    union { u64 halves[2]; WORD word; } pattern = {{p.pattern, p.pattern}};
    *(WORD*)(p.out + at[1]) = p.source ? *(const WORD*)(p.source + at[0]) : pattern.word;
}
