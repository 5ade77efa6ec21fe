// Hopper's own instructions: barriers in shared memory, bulk copies, and products by warpgroups.
#pragma once

DEVICE void init_barrier(u64* barrier, u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                 :: "r"(shared_address(barrier)), "r"(arrivals) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

DEVICE void arrive(u64* barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];"
                 :: "r"(shared_address(barrier)) : "memory");
}

// Waits until the barrier has completed its round number `round`, counted from 0. A try lasts a
// microsecond at most. After 2^24 of them the run fails, so that a fault cannot hang the card.
DEVICE void await_barrier(u64* barrier, u32 round) {
    asm volatile("{.reg .pred done, more; .reg .u32 tries; mov.u32 tries, 0;"
                 "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1, 1000;"
                 "@done bra DONE; add.u32 tries, tries, 1; setp.lt.u32 more, tries, 1 << 24;"
                 "@more bra AGAIN; trap; DONE:}"
                 :: "r"(shared_address(barrier)), "r"(round & 1) : "memory");
}

// Copies to shared memory, and counts as one arrival at `barrier` once the bytes are there.
DEVICE void copy_bulk(void* to, const void* from, u32 bytes, u64* barrier) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :: "r"(shared_address(barrier)), "r"(bytes) : "memory");
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1], %2, [%3];"
                 :: "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(barrier))
                 : "memory");
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all of the warp's groups of products but the last PENDING.
template <int PENDING> DEVICE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}

// As N / 8 calls of `mma` in each of four warps. `b` points into the first of N swizzled rows of 128
// bytes, which start at a multiple of 1,024.
template <int N, bool BRAIN> DEVICE void wgmma(float* c, const u32* a, const char* b) {
    const u64 SWIZZLED_ROWS = 1ull << 62 | 64ull << 32 | 1ull << 16;
    u64 descriptor = SWIZZLED_ROWS | (shared_address(b) & 0x3ffff) >> 4;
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
                 SHAPE ".f32." TYPE "." TYPE " " OPERANDS ", adds, 1, 1, 0;}"              \
                 : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor))
#define OF_WIDTH(WIDTH, OPERANDS, ...)                                                     \
    if constexpr (N == WIDTH && BRAIN) TYPED("m64n" #WIDTH "k16", "bf16", OPERANDS, __VA_ARGS__); \
    if constexpr (N == WIDTH && !BRAIN) TYPED("m64n" #WIDTH "k16", "f16", OPERANDS, __VA_ARGS__)
    OF_WIDTH(16, "{" R8 "}, {%8,%9,%10,%11}, %12", C8(0));
    OF_WIDTH(32, "{" R16 "}, {%16,%17,%18,%19}, %20", C16(0));
    OF_WIDTH(64, "{" R32 "}, {%32,%33,%34,%35}, %36", C32(0));
    OF_WIDTH(128, "{" R64 "}, {%64,%65,%66,%67}, %68", C32(0), C32(32));
}
