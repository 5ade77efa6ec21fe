// Sums, maxima and first keys over a *team*: one thread, one subgroup, or the whole workgroup.
// Every member must make each call.
#ifndef TEAM_GLSL
#define TEAM_GLSL

#include "keys.glsl"

layout(constant_id = 0) const uint TEAM = 1;

// This thread's place in its team, and its team's in the dispatch.
uint member_id() { return thread_id() % TEAM; }
uint team_id() { return group_id() * (THREADS / TEAM) + thread_id() / TEAM; }

shared uvec2 subgroup_results[SUBGROUPS];

// Publishes a value from each subgroup. The first barrier waits for the readers of the last one.
void share(uvec2 bits) {
    barrier();
    if (gl_SubgroupInvocationID == 0) subgroup_results[gl_SubgroupID] = bits;
    barrier();
}

#define FOR_SHARED(i) for (uint i = gl_SubgroupInvocationID; i < SUBGROUPS; i += SUBGROUP_SIZE)

vec2 team_sum(vec2 own) {
    if (TEAM == 1) return own;
    vec2 sum = subgroupAdd(own);
    if (TEAM == SUBGROUP_SIZE) return sum;
    share(floatBitsToUint(sum));
    sum = vec2(0);
    FOR_SHARED(i) sum += uintBitsToFloat(subgroup_results[i]);
    return subgroupAdd(sum);
}

float team_sum(float own) { return team_sum(vec2(own, 0)).x; }

// With a NaN among the values, the result is any of them.
float team_max(float own) {
    if (TEAM == 1) return own;
    float largest = subgroupMax(own);
    if (TEAM == SUBGROUP_SIZE) return largest;
    share(uvec2(floatBitsToUint(largest)));
    FOR_SHARED(i) largest = max(largest, uintBitsToFloat(subgroup_results[i].x));
    return subgroupMax(largest);
}

uvec2 subgroup_first(uvec2 own) {
    uint x = subgroupMin(own.x);
    return uvec2(x, subgroupMin(own.x == x ? own.y : ~0u));
}

uvec2 team_first(uvec2 own) {
    if (TEAM == 1) return own;
    uvec2 first = subgroup_first(own);
    if (TEAM == SUBGROUP_SIZE) return first;
    share(first);
    FOR_SHARED(i) first = first_of(first, subgroup_results[i]);
    return subgroup_first(first);
}

// The sum over the members before this one, and over all.
vec2 team_scan(float own) {
    if (TEAM == 1) return vec2(0, own);
    vec2 sums = vec2(subgroupExclusiveAdd(own), subgroupAdd(own));
    if (TEAM == SUBGROUP_SIZE) return sums;
    share(floatBitsToUint(sums));
    vec2 others = vec2(0);
    FOR_SHARED(i) {
        float total = uintBitsToFloat(subgroup_results[i].y);
        others += vec2(i < gl_SubgroupID ? total : 0.0, total);
    }
    return subgroupAdd(others) + vec2(sums.x, 0);
}

#endif
