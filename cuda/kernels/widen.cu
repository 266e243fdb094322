// Copies pages of an FP8 cache to the same places in a layer of bf16, where prefill attention reads
// them. One block for each page and KV head.
#include "layout.cuh"
#include "step.cuh"

constexpr int THREADS = PLAIN_THREADS;

struct Arguments : Launch {
    const u8* cache;
    u8* wide;
    int first_page;  // in `Step::page`
};

KERNEL widen(ARGUMENTS a) {
    a.admit_next();
    u64 page = page_offset(a.step->page[a.first_page + blockIdx.x / KV_HEADS], blockIdx.x % KV_HEADS);
    a.await_inputs();
    uint2 pieces[PAGE_HEAD_BYTES / 16 / THREADS];
    UNROLL for (int i = 0; i < sizeof(pieces) / 8; i++) pieces[i] = ((const uint2*)(a.cache + page / 2))[i * THREADS + threadIdx.x];
    UNROLL for (int i = 0; i < sizeof(pieces) / 8; i++) ((uint4*)(a.wide + page))[i * THREADS + threadIdx.x] = fp8_to_bf16(pieces[i]);
}
