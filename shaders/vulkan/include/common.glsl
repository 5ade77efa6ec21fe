// The calling convention of every shader. The host's side is backends/vulkan/src/dispatch.rs.
//
// - A tensor is the 64-bit address of its first element: `F32s(p.x).at[i]`. Indices in `at[]` are
//   signed 32-bit, so an offset that may be larger is added to the address.
// - Parameters are one block, `PARAMS { ... } p;`, in scalar layout and in the order in which the
//   host appends them. A kernel whose start-up latency matters instead defines PUSHED_PARAMS as its
//   fields, at most 112 bytes of them, before it includes this file.
// - Specialisation constants are numbered from 0, in the order in which the host lists them.
// - The grid has one axis. `group_id()` is right even where the host had to split the dispatch.
// - THREADS is a multiple of SUBGROUP_SIZE, and every subgroup is full.
#ifndef COMMON_GLSL
#define COMMON_GLSL

#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_scalar_block_layout : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_shader_8bit_storage : require
#extension GL_EXT_shader_explicit_arithmetic_types : require
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_ballot : require
#extension GL_KHR_shader_subgroup_shuffle : require
#extension GL_KHR_shader_subgroup_vote : require

layout(local_size_x_id = 100) in;
layout(constant_id = 101) const uint THREADS = 256;
layout(constant_id = 102) const uint SUBGROUP_SIZE = 32;
const uint SUBGROUPS = THREADS / SUBGROUP_SIZE;
// What a driver gets wrong: see `shader_faults` in driver/quirks.rs.
layout(constant_id = 103) const bool JOINS_SUBGROUP_BARRIERS = false;
layout(constant_id = 104) const bool LOADS_IN_UNTAKEN_BRANCHES = false;

#define INFINITY uintBitsToFloat(0x7f800000u)

#define POINTER(Name, Element, bytes) \
    layout(buffer_reference, scalar, buffer_reference_align = bytes) buffer Name { Element at[]; }
POINTER(U8s, uint8_t, 1);
POINTER(U16s, uint16_t, 2);
POINTER(U32s, uint, 4);
POINTER(U32x2s, uvec2, 8);
POINTER(U32x4s, uvec4, 16);
POINTER(I32s, int, 4);
POINTER(I64s, int64_t, 8);
POINTER(F16s, float16_t, 2);
POINTER(F32s, float, 4);
POINTER(F32x4s, vec4, 16);

#define LAUNCH_FIELDS uint64_t error_word; uint node; uint first_group;
#define PARAMS layout(binding = 0, scalar) uniform Params

#ifdef PUSHED_PARAMS
layout(push_constant, scalar) uniform Launch { LAUNCH_FIELDS PUSHED_PARAMS } p;
#define launch p
#else
layout(push_constant, scalar) uniform Launch { LAUNCH_FIELDS } launch;
#endif

uint group_id() { return launch.first_group + gl_WorkGroupID.x; }

// This invocation's index in its workgroup. Neighbours in this order share a subgroup, which
// Vulkan does not promise of gl_LocalInvocationIndex.
uint thread_id() { return gl_SubgroupID * SUBGROUP_SIZE + gl_SubgroupInvocationID; }

// Word `index` of an optional table, whose address is 0 where it is absent. Every load whose address
// all threads share, and which only a short branch guards, must be one of these.
uint word_or(uint64_t table, uint64_t index, uint otherwise) {
    if (!LOADS_IN_UNTAKEN_BRANCHES) return table == 0 ? otherwise : U32s(table + 4 * index).at[0];
    uint word = U32s(table == 0 ? launch.error_word : table + 4 * index).at[0];
    return table == 0 ? otherwise : word;
}

float float_or(uint64_t address, float otherwise) { return uintBitsToFloat(word_or(address, 0, floatBitsToUint(otherwise))); }

// Fails the run, naming this node. The caller skips the access.
void report_bad_index() { U32s(launch.error_word).at[0] = launch.node; }

uint ceil_div(uint a, uint b) { return (a + b - 1) / b; }

#endif
