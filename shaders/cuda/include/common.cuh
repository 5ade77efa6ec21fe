// What every kernel shares: its parameters, its place in the order of kernels, and plain values.
//
// The host defines a kernel's constants, and PARAMS, the fields of its one argument, from the names
// in backends/cuda/src/kernels/. A kernel defines `run`, which calls `await_inputs` before it
// touches memory that another kernel writes.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define INF __uint_as_float(0x7f800000)
#include "ptx.cuh"

// GGUF's type ids.
enum : u32 {
    F32 = 0, F16 = 1, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q2_K = 10, Q3_K = 11,
    Q4_K = 12, Q5_K = 13, Q6_K = 14, IQ4_NL = 20, IQ4_XS = 23, I32 = 26, I64 = 27, BF16 = 30,
    MXFP4 = 39, Q1_0 = 41, ABSENT = 255
};

DEVICE float from_bf16(u16 bits) { return __uint_as_float((u32)bits << 16); }

DEVICE constexpr u32 float_bytes(u32 dtype) { return dtype == F32 ? 4 : 2; }

DEVICE float load(u32 dtype, const char* at) {
    if (dtype == F32) return *(const float*)at;
    return dtype == F16 ? from_f16(*(const u16*)at) : from_bf16(*(const u16*)at);
}

DEVICE void store(u32 dtype, char* at, float value) {
    if (dtype == F32) *(float*)at = value;
    else *(u16*)at = dtype == F16 ? to_f16(value) : to_bf16(value);
}

DEVICE i64 load_integer(u32 dtype, const char* at) {
    return dtype == I32 ? *(const int*)at : *(const i64*)at;
}

// Eight floats that start at a multiple of 16 bytes.
DEVICE void load_eight(u32 dtype, const char* at, float (&values)[8]) {
    uint4 first = *(const uint4*)at, second = dtype == F32 ? *(const uint4*)(at + 16) : first;
    u32 words[8] = {first.x, first.y, first.z, first.w, second.x, second.y, second.z, second.w};
    UNROLL for (int i = 0; i < 8; i++) {
        u16 half = words[i / 2] >> i % 2 * 16;
        values[i] = dtype == F32   ? __uint_as_float(words[i])
                    : dtype == F16 ? from_f16(half)
                                   : from_bf16(half);
    }
}

DEVICE void store_eight(u32 dtype, char* at, const float (&v)[8]) {
    auto pair = [&](int i) {
        return dtype == F16 ? to_f16_pair(v[i], v[i + 1]) : to_bf16_pair(v[i], v[i + 1]);
    };
    if (dtype == F32) {
        *(float4*)at = float4{v[0], v[1], v[2], v[3]};
        *(float4*)(at + 16) = float4{v[4], v[5], v[6], v[7]};
    } else {
        *(uint4*)at = uint4{pair(0), pair(2), pair(4), pair(6)};
    }
}

// A tensor, with its strides in bytes.
struct View {
    char* start;
    u32 dtype;
    // No kernel that may still be running writes it, so it may be read before `await_inputs`.
    u32 settled;
    u64 strides[4];

    DEVICE bool present() const { return dtype != ABSENT; }
    DEVICE char* at(u64 i, u64 j = 0, u64 k = 0, u64 l = 0) const {
        return start + i * strides[0] + j * strides[1] + k * strides[2] + l * strides[3];
    }
    DEVICE float get(u64 i, u64 j = 0, u64 k = 0, u64 l = 0) const {
        return load(dtype, at(i, j, k, l));
    }
    DEVICE i64 integer(u64 i, u64 j = 0) const { return load_integer(dtype, at(i, j)); }
};

template <class... Views> DEVICE bool is_settled(const Views&... views) {
    return ((!views.present() || views.settled) && ...);
}

// How a kernel overlaps with its neighbours; see backends/cuda/src/schedule.rs.
enum : u32 { LEADS, FOLLOWS, PASSES };

struct Params {
    // Where a bad index is reported, and the number of the first node that this kernel may blame.
    u32* error;
    u32 culprit;
    u32 order;
    PARAMS
};

DEVICE void report_bad_index(const Params& p, u32 node = 0) { *p.error = p.culprit + node; }

// A kernel that `holds_next` calls `let_next_kernel_start` itself, later.
DEVICE void await_inputs(const Params& p, bool holds_next = false) {
    if (p.order != FOLLOWS) {
        await_previous_kernel();
        if (!holds_next) let_next_kernel_start();
    } else {
        drop_cached_lines();
    }
}

DEVICE void run(const Params& p);

#ifndef BOUNDS
#define BOUNDS 1024
#endif

extern "C" __global__ void __launch_bounds__(BOUNDS) KERNEL(const __grid_constant__ Params p) {
    if (p.order != LEADS) let_next_kernel_start();
    run(p);
    // The next kernel waits for this one alone, so this one may not end before its predecessor.
    if (p.order == FOLLOWS && blockIdx.x == 0 && threadIdx.x == 0) await_previous_kernel();
}

// The warp's place in its block. The shuffle tells the compiler that all lanes agree on it.
DEVICE u32 warp_number() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

DEVICE u64 thread_number() { return (u64)blockIdx.x * blockDim.x + threadIdx.x; }

// Divides `index` by `extent`, and gives the remainder.
DEVICE u64 peel(u64& index, u64 extent) {
    u64 quotient = (index | extent) >> 32 ? index / extent : (u32)index / (u32)extent;
    u64 remainder = index - quotient * extent;
    index = quotient;
    return remainder;
}

// The offset of each operand at one step of a walk; see backends/cuda/src/kernels/walk.rs.
template <class Walk, int N> DEVICE void locate(const Walk& walk, u64 step, u64 (&offsets)[N]) {
    UNROLL for (int i = 0; i < N; i++) offsets[i] = 0;
    _Pragma("unroll 1") for (u32 axis = 0; axis < walk.rank; axis++) {
        u64 index = axis + 1 < walk.rank ? peel(step, walk.axes[axis].extent) : step;
        UNROLL for (int i = 0; i < N; i++) offsets[i] += index * walk.axes[axis].strides[i];
    }
}

// The larger, or NaN if either is.
DEVICE float larger(float a, float b) { return a != a || a > b ? a : b; }

struct Sum {
    DEVICE float operator()(float a, float b) const { return a + b; }
};
struct Largest {
    DEVICE float operator()(float a, float b) const { return larger(a, b); }
};
struct Least {
    template <class T> DEVICE T operator()(T a, T b) const { return a < b ? a : b; }
};
struct Greatest {
    template <class T> DEVICE T operator()(T a, T b) const { return a > b ? a : b; }
};

template <class T, class F> DEVICE T across_warp(T value, F combine) {
    UNROLL for (int step = 16; step > 0; step /= 2) {
        value = combine(value, __shfl_xor_sync(~0u, value, step));
    }
    return value;
}

DEVICE u32 least_in_warp(u32 value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_min_sync(~0u, value);
#else
    return across_warp(value, Least());
#endif
}

// Combines the values of all the block's threads. `neutral` changes nothing.
template <class T, class F> DEVICE T across_block(T value, T neutral, F combine) {
    __shared__ T partials[32];
    value = across_warp(value, combine);
    if (blockDim.x == 32) return value;
    u32 lane = threadIdx.x % 32;
    if (lane == 0) partials[threadIdx.x / 32] = value;
    __syncthreads();
    value = lane < blockDim.x / 32 ? partials[lane] : neutral;
    __syncthreads();
    return across_warp(value, combine);
}

// Whether this block is the last of `blocks` to get here. If so it sees what the others wrote, by
// `__ldcg`, and the counter is zero again.
DEVICE bool is_last_block(u32* counter, u32 blocks) {
    __syncthreads();
    bool last = false;
    if (threadIdx.x == 0) {
        __threadfence();
        last = atomicInc(counter, blocks - 1) == blocks - 1;
        __threadfence();
    }
    return __syncthreads_or(last);
}
