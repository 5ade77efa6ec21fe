// Hopper's own instructions: barriers in shared memory, bulk copies, rings of them, and products by warpgroups.
#pragma once

// Two warpgroups multiply, and a third, which needs few registers, only starts copies.
constexpr u32 MULTIPLYING_WARPS = 8;
DEVICE void give_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 40;"); }
DEVICE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 232;"); }

// Swizzled rows start at a multiple of 1,024.
DEVICE char* aligned_shared() { return dynamic_shared() + (-shared_address(dynamic_shared()) & 1023); }

DEVICE void init_barrier(u64* barrier, u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                 :: "r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

// Waits until the barrier has completed a round whose number has this `parity`; at first, an odd one
// has. A try lasts a microsecond at most. After 2^24 of them the run fails, so that a fault cannot hang
// the card.
DEVICE void await_barrier(u64* barrier, u32 parity) {
    asm volatile("{.reg .pred done, more; .reg .u32 tries;"
                 "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @done bra DONE; mov.u32 tries, 0;"
                 "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1, 1000;"
                 "@done bra DONE; add.u32 tries, tries, 1; setp.lt.u32 more, tries, 1 << 24;"
                 "@more bra AGAIN; trap; DONE:}"
                 :: "r"(shared_address(barrier)), "r"(parity) : "memory");
}

// A thread's place in a ring of N stages, which copies fill and the multiplying warps empty.
template <u32 N> struct Ring {
    // For each stage, one for filling it; and then for each, one for emptying it.
    u64* barriers;
    u32 stage = 0, parity = 0;

    DEVICE void init() const {
        UNROLL for (u32 i = 0; i < 2 * N; i++) init_barrier(barriers + i, i < N ? 1 : MULTIPLYING_WARPS);
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
    DEVICE void advance() {
        parity ^= stage + 1 == N;
        stage = stage + 1 == N ? 0 : stage + 1;
    }
    // Waits until the stage is empty, and gives the barrier for the copies of so many bytes.
    DEVICE u64* refill(u32 bytes) const {
        await_barrier(barriers + N + stage, parity ^ 1);
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     :: "r"(shared_address(barriers + stage)), "r"(bytes) : "memory");
        return barriers + stage;
    }
    DEVICE void await() const { await_barrier(barriers + stage, parity); }
    // The whole warp calls these, once it has read the stage.
    DEVICE void release(u32 which) const {
        asm volatile("{.reg .pred first; elect.sync _|first, 0xffffffff;"
                     "@first mbarrier.arrive.shared::cta.b64 _, [%0];}"
                     :: "r"(shared_address(barriers + N + which)) : "memory");
    }
    DEVICE void release_previous() const { release(stage == 0 ? N - 1 : stage - 1); }
};

// Copies to shared memory, and counts the bytes at `barrier` once they are there.
DEVICE void copy_bulk(void* to, const void* from, u32 bytes, u64* barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1], %2, [%3];"
                 :: "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(barrier))
                 : "memory");
}

// The same for the box at a corner of a matrix; see backends/cuda/src/driver/boxes.rs.
DEVICE void copy_box(void* to, const void* map, u32 column, u32 row, u64* barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];"
                 :: "r"(shared_address(to)), "l"(map), "r"(column), "r"(row), "r"(shared_address(barrier))
                 : "memory");
}

DEVICE void prefetch_map(const void* map) { asm volatile("prefetch.tensormap [%0];" :: "l"(map)); }

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all of the warp's groups of products but the last N.
template <int N> DEVICE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(N) : "memory");
}

// As N / 8 calls of `mma` in each of four warps. `b` is a `shared_address` in the first of N swizzled
// rows of 128 bytes; or, ACROSS, that of 16 such rows of a box of 64×64, with further boxes behind it.
template <int N, bool BRAIN, bool ACROSS = false> DEVICE void wgmma(float* c, const u32* a, u32 b) {
    const u64 SWIZZLED_ROWS = 1ull << 62 | 64ull << 32;
    u64 descriptor = SWIZZLED_ROWS | ((ACROSS ? 512 : 1) << 16) + b / 16;
#define C4(I) "+f"(c[I]), "+f"(c[I + 1]), "+f"(c[I + 2]), "+f"(c[I + 3])
#define C8(I) C4(I), C4(I + 4)
#define C16(I) C8(I), C8(I + 8)
#define C32(I) C16(I), C16(I + 16)
#define R8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define R16 R8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define R32 R16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define R64 R32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
                ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define TYPED(SHAPE, TYPE, OPERANDS, ...)                                                  \
    asm volatile("{.reg .pred adds; setp.eq.u32 adds, 0, 0; wgmma.mma_async.sync.aligned." \
                 SHAPE ".f32." TYPE "." TYPE " " OPERANDS ";}"                           \
                 : __VA_ARGS__                                                             \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor), "n"((int)ACROSS))
#define OF_WIDTH(WIDTH, OPERANDS, ...)                                                     \
    if constexpr (N == WIDTH && BRAIN) TYPED("m64n" #WIDTH "k16", "bf16", OPERANDS, __VA_ARGS__); \
    if constexpr (N == WIDTH && !BRAIN) TYPED("m64n" #WIDTH "k16", "f16", OPERANDS, __VA_ARGS__)
    OF_WIDTH(16, "{" R8 "}, {%8,%9,%10,%11}, %12, adds, 1, 1, %13", C8(0));
    OF_WIDTH(32, "{" R16 "}, {%16,%17,%18,%19}, %20, adds, 1, 1, %21", C16(0));
    OF_WIDTH(64, "{" R32 "}, {%32,%33,%34,%35}, %36, adds, 1, 1, %37", C32(0));
    OF_WIDTH(128, "{" R64 "}, {%64,%65,%66,%67}, %68, adds, 1, 1, %69", C32(0), C32(32));
}
