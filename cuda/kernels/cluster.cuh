// Blocks of a cluster reach into each other's shared memory. None may end while another still does so.
#pragma once
#include "ptx.cuh"

// Meets every thread of the cluster that has not ended.
DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The same place in another block's shared memory.
DEVICE u32 in_block(int block, const void* pointer) {
    u32 address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(block));
    return address;
}

DEVICE void arrive_in_block(int block, Barrier& barrier) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(block, &barrier)) : "memory");
}

// That block must expect the four bytes.
DEVICE void send_to_block(int block, u32& to, u32 value, Barrier& landed) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(in_block(block, &to)), "r"(value),
                 "r"(in_block(block, &landed))
                 : "memory");
}

// One read of L2 that lands in both blocks of a pair, and counts on the barrier of each.
DEVICE void copy_bulk_to_pair(u32 to, const void* from, int bytes, Barrier& landed, u64 policy) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint [%0], [%1], %2, [%3], 3, %4;" ::
            "r"(to), "l"(from), "r"(bytes), "r"(shared_address(&landed)), "l"(policy)
        : "memory");
}
