// Picking a token's experts, and the lists by which a grouped product finds its rows.
#pragma once
#include "numbers.cuh"
#include "step.cuh"

constexpr int LOGITS_PER_LANE = div_ceil(EXPERTS, 32), ROUTER_WIDTH = div_ceil(EXPERTS, 64) * 64;

constexpr int COUNTER_STRIDE = COUNTER_BYTES / 4;

// One (token, slot) pair in an expert's list.
struct alignas(8) Assignment {
    int index;  // token * TOP_K + slot
    float weight;
};

struct alignas(8) Choice {
    int expert;
    float weight;
};

// One list for each of this rank's experts. Its order varies from run to run, but a row's product
// does not depend on its place.
struct Lists {
    int* counts;
    Assignment* entries;
    u64 capacity;

    // Lane s brings the row's choice for slot s. Returns a bit for each slot whose expert is here.
    DEVICE u32 add(u32 row, Choice choice) const {
        u32 slot = threadIdx.x % 32, expert = choice.expert - FIRST_EXPERT;
        bool here = slot < TOP_K && expert < LOCAL_EXPERTS;
        if (here) entries[expert * capacity + atomicAdd(counts + expert * COUNTER_STRIDE, 1)] = {int(row * TOP_K + slot), choice.weight};
        return __ballot_sync(ALL_LANES, here);
    }
};

// One block calls it.
DEVICE void clear_counts(int* counts) {
    for (int expert = threadIdx.x; expert < LOCAL_EXPERTS; expert += blockDim.x) counts[expert * COUNTER_STRIDE] = 0;
}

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

// The router's product, as gemm.cu leaves it.
struct Router {
    const float* logits;  // `parts` partial sums a token
    int parts;
    int final_layer;  // where only the tokens that are read matter

    DEVICE bool wants(const Step* step, int token) const { return token < step->tokens && (!final_layer || step->token[token].is_read); }

    // A whole warp calls it.
    DEVICE Choice choose(u64 token) const {
        float sums[LOGITS_PER_LANE] = {};
        const float* first = logits + token * parts * ROUTER_WIDTH + threadIdx.x % 32;
        UNROLL for (int part = 0; part < MAX_PARTS; part++)
            UNROLL for (int i = 0; i < LOGITS_PER_LANE; i++) sums[i] += part < parts ? first[part * ROUTER_WIDTH + 32 * i] : 0.0f;
        return choose_experts(sums);
    }
};
