// In a step of few tokens, memory is idle from the end of attention until the experts are chosen.
// So each router's launch also applies the next layer's router to its own input, which picks most of
// the experts that that layer will. Spare blocks of the next launch ask L2 for their weights while it
// waits. A guess changes no result.
#pragma once
#include "layout.cuh"
#include "router.cuh"

struct Guess {
    float* logits;  // a row for each token
    const u8* experts;
    u32 expert_blocks;
    const u8* next_router;  // null in the last layer
    const Eight* next_norm;

    // Each of `fetchers` blocks calls it with its own index, and has more warps than tokens.
    DEVICE void fetch(const Launch& launch, const float* bias, u32 tokens, u32 index, u32 fetchers) const {
        // Asking faster than memory answers would hold up the kernels that are running.
        constexpr int BYTES_A_CYCLE = 1440, MOST_BLOCKS = (36 << 20) / BLOCK;
        // Once the inputs are ready, it asks for a few more at once, and ends before the router does.
        constexpr int LATE_BLOCKS = 6;
        __shared__ unsigned short guessed[GEMV_TOKENS * TOP_K];  // each token's best, then each one's second, ...
        __shared__ volatile bool ready;
        u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
        if (warp < tokens) {
            Logits row;
            load_logits(row, logits, warp);
            int expert = choose_experts(row, bias, 0, nullptr).expert;
            if (lane < TOP_K) guessed[lane * tokens + warp] = expert;
        }
        ready = false;
        __syncthreads();
        if (warp == 1) launch.await_inputs(), ready = true;
        if (warp || !one_lane()) return;
        u32 pace = fetchers * BLOCK / BYTES_A_CYCLE, due = clock(), end = min(MOST_BLOCKS, tokens * TOP_K * expert_blocks);
        for (u32 at = index, late = 0; at < end; at += fetchers, due += pace) {
            if (ready && ++late > LATE_BLOCKS) return;
            while (!late && int((u32)clock() - due) < 0) {}
            prefetch(experts + ((u64)guessed[at / expert_blocks] * expert_blocks + at % expert_blocks) * BLOCK, BLOCK);
        }
    }
};
