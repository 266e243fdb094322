// Picking a token's experts, and the lists by which a grouped product finds its rows.
#pragma once
#include "numbers.cuh"

constexpr int LOGITS_PER_LANE = div_ceil(EXPERTS, 32), ROUTER_WIDTH = div_ceil(EXPERTS, 64) * 64;

// Counters lie a cache line apart, so that additions to different experts do not queue.
constexpr int COUNTER_STRIDE = 32;

// One (token, slot) pair in an expert's list.
struct alignas(8) Assignment {
    int index;  // token * TOP_K + slot
    float weight;
};

struct Lists {
    int* counts;
    Assignment* entries;
    u64 capacity;  // of each expert's list
};

struct Choice {
    int expert;
    float weight;
};

// Lane l brings the logits of experts l, l + 32, ...; lane s < TOP_K leaves with slot s. A logit's
// lowest bits give way to its expert's index, so the experts are distinct whatever the logits hold.
DEVICE Choice choose_experts(const float (&logits)[LOGITS_PER_LANE]) {
    constexpr u32 INDEX = EXPERTS <= 128 ? 127 : 1023;
    int lane = threadIdx.x % 32;
    u32 keys[LOGITS_PER_LANE], mine = 0, first = 0;
    UNROLL for (int i = 0; i < LOGITS_PER_LANE; i++) {
        u32 expert = lane + 32 * i;
        keys[i] = expert < EXPERTS ? (max(to_rank(logits[i]), INDEX + 1) | INDEX) - expert : 0;
    }
    UNROLL for (int slot = 0; slot < TOP_K; slot++) {
        u32 best = 0;
        UNROLL for (int i = 0; i < LOGITS_PER_LANE; i++) best = max(best, keys[i]);
        best = __reduce_max_sync(ALL_LANES, best);
        UNROLL for (int i = 0; i < LOGITS_PER_LANE; i++) keys[i] = keys[i] == best ? 0 : keys[i];
        if (slot == 0) first = best;
        if (slot == lane) mine = best;
    }
    auto mass = [&](u32 key) { return key ? __expf(from_rank(key | INDEX) - from_rank(first | INDEX)) : 0.0f; };
    float weight = mass(mine), total = weight;
    if (!NORMALIZE_ROUTING) UNROLL for (int i = 0; i < LOGITS_PER_LANE; i++) total += mass(keys[i]);
    return {int(~mine & INDEX), __fdividef(weight, sum_over<32>(total))};
}
