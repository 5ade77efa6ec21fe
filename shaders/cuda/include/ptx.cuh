// Every instruction that CUDA C++ has no word for. NVRTC comes with no headers, so there is no
// `half` either: two 16-bit floats travel in a u32, the first in its low bits.
#pragma once

DEVICE char* dynamic_shared() {
    extern __shared__ __align__(16) char bytes[];
    return bytes;
}

DEVICE u32 shared_address(const void* at) { return (u32)__cvta_generic_to_shared(at); }

// Keeps the compiler from moving a use of the register across this point.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value) :: "memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value) :: "memory"); }

DEVICE float from_f16(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE u16 to_f16(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

DEVICE u32 to_f16_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return to_f16(low) | (u32)to_f16(high) << 16;
#endif
}

DEVICE u16 to_bf16(float value) {
    u32 bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

DEVICE u32 to_bf16_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return to_bf16(low) | (u32)to_bf16(high) << 16;
#endif
}

template <bool BRAIN> DEVICE u32 to_pair(float low, float high) {
    return BRAIN ? to_bf16_pair(low, high) : to_f16_pair(low, high);
}

DEVICE u32 sub_pairs(u32 a, u32 b) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

DEVICE u32 mul_pairs(u32 a, u32 b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

template <bool BRAIN> DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
    if constexpr (BRAIN) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    else asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

// One half of a pair, twice. The arithmetic above does this to an operand for free.
DEVICE u32 twice(u32 pair, bool high) {
    if (high) asm("{.reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {h, h};}" : "+r"(pair));
    else asm("{.reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {l, l};}" : "+r"(pair));
    return pair;
}

// (bits & mask) | rest, as one instruction even where mask and rest are both constants.
DEVICE u32 insert_bits(u32 bits, u32 mask, u32 rest) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(rest));
    return bits;
}

constexpr float LOG2_E = 1.44269504f;

DEVICE float quick_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float quick_exp(float x) { return quick_exp2(x * LOG2_E); }

// A subnormal counts as 0.
DEVICE float quick_log2(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Right to a unit in the last place.
DEVICE float quick_sqrt(float x) {
    asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

// c[16×8] += a[16×16]·b[16×8]. Lane 4g + t holds, of rows g and g + 8 in turn, a's columns 2t and
// 2t + 1 and then those 8 further on; of b's column g, the same rows; and c's columns 2t, 2t + 1.
template <bool BRAIN> DEVICE void mma(float* c, const u32* a, u32 b0, u32 b1) {
#define SUMS "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
#if __CUDA_ARCH__ >= 800
#define MMA(TYPE)                                                                   \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "              \
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                     \
        : SUMS : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (BRAIN) MMA("bf16");
    else MMA("f16");
#else
    static_assert(!BRAIN, "bf16 needs compute capability 8.0");
#define MMA(A0, A1, B)                                                              \
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "                         \
        "{%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};" : SUMS : "r"(A0), "r"(A1), "r"(B))
    MMA(a[0], a[1], b0);
    MMA(a[2], a[3], b1);
#endif
#undef MMA
#undef SUMS
}

// Four 8×8 matrices from shared memory. Lane 8i + r names row r of matrix i.
template <bool TRANSPOSED> DEVICE void load_matrices(u32 (&to)[4], const void* row) {
#define LOAD(MODE)                                                                         \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" MODE ".shared.b16 {%0,%1,%2,%3}, [%4];"   \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                      \
                 : "r"(shared_address(row)) : "memory")
    if constexpr (TRANSPOSED) LOAD(".trans");
    else LOAD("");
#undef LOAD
}

// The transpose of an 8×8 matrix, of which lane 4g + t holds columns 2t and 2t + 1 of row g.
DEVICE u32 transposed(u32 pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

// Starts a copy of 16 bytes to a `shared_address`, or of zeros where the source is not `valid`.
DEVICE void copy_async(u32 to, const void* from, bool valid = true) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(to), "l"(from), "r"(valid ? 16 : 0) : "memory");
#else
    *(uint4*)__cvta_shared_to_generic(to) = valid ? *(const uint4*)from : uint4{0, 0, 0, 0};
#endif
}

// Makes a group of the thread's copies since the last call.
DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of the thread's groups but the last PENDING.
template <int PENDING> DEVICE void await_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
#endif
}

DEVICE void prefetch(const void* at) { asm volatile("prefetch.global.L2 [%0];" :: "l"(at)); }

DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Later loads miss this core's cache, as they do after `await_previous_kernel`. Older compilers have
// only the fence that also waits for a round trip to memory.
DEVICE void drop_cached_lines() {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ >= 13
    asm volatile("fence.acquire.gpu;" ::: "memory");
#else
    asm volatile("fence.acq_rel.gpu;" ::: "memory");
#endif
}
