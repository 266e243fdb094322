// Picks a token's experts from the router's logits. A warp does it: lane l brings the logits of
// experts l, l + 32, ..., and lane s leaves with slot s. A shared expert's gate follows the logits.
#pragma once
#include "experts.cuh"

constexpr int LOGITS_PER_LANE = div_ceil(EXPERTS + SHARED_GATED, 32), ROUTER_WIDTH = div_ceil(EXPERTS + SHARED_GATED, 64) * 64;
using Logits = float[LOGITS_PER_LANE];
using Keys = u32[LOGITS_PER_LANE];  // zero for an expert that cannot be picked

// From rows that gemv.cu has left.
DEVICE void load_logits(Logits& logits, const float* rows, int token) {
    UNROLL for (int i = 0; i < LOGITS_PER_LANE; i++) logits[i] = __ldcg(rows + token * ROUTER_WIDTH + threadIdx.x % 32 + 32 * i);
}

// The largest key below `bound`, or of all if that is zero. Subtraction wraps those keys round to the top.
DEVICE u32 largest_key(const Keys& keys, u32 bound = 0) {
    u32 best[4] = {};
    UNROLL for (int i = 0; i < LOGITS_PER_LANE; i++) best[i % 4] = max(best[i % 4], keys[i] - bound);
    return __reduce_max_sync(ALL_LANES, max(max(best[0], best[1]), max(best[2], best[3]))) + bound;
}

// A logit's lowest bits give way to its expert's index, so the experts are distinct whatever the logits hold.
DEVICE Choice pick_by_softmax(const Logits& logits) {
    constexpr u32 INDEX = EXPERTS <= 128 ? 127 : EXPERTS <= 512 ? 511 : 1023;
    int lane = threadIdx.x % 32;
    Keys keys;
    u32 mine = 0, first = 0, best = 0;
    UNROLL for (int i = 0; i < LOGITS_PER_LANE; i++) {
        u32 expert = lane + 32 * i;
        keys[i] = expert < EXPERTS ? (max(to_rank(logits[i]), INDEX + 1) | INDEX) - expert : 0;
    }
    UNROLL for (int slot = 0; slot < PICKS; slot++) {
        best = largest_key(keys, best);
        if (slot == 0) first = best;
        if (slot == lane) mine = best;
    }
    auto mass = [&](u32 key) { return key ? __expf(from_rank(key | INDEX) - from_rank(first | INDEX)) : 0.0f; };
    float weight = mass(mine), total = NORMALIZE_ROUTING ? weight : 0;
    if (!NORMALIZE_ROUTING) UNROLL for (int i = 0; i < LOGITS_PER_LANE; i++) total += mass(keys[i]);
    return {int(~mine & INDEX), __fdividef(weight, sum_over<32>(total))};
}

// Removes the first expert with the largest key, and returns it with its score. Sigmoids lie too
// close together to give up bits.
DEVICE Choice take_best(Keys& keys) {
    u32 best = largest_key(keys), lane = threadIdx.x % 32, expert = ~0u;
    UNROLL for (int i = LOGITS_PER_LANE - 1; i >= 0; i--) expert = keys[i] == best ? lane + 32 * i : expert;
    expert = __reduce_min_sync(ALL_LANES, expert);
    UNROLL for (int i = 0; i < LOGITS_PER_LANE; i++) keys[i] = lane + 32 * i == expert ? 0 : keys[i];
    return {int(expert), from_rank(best)};
}

// By sigmoids, from the groups whose best two score most. The bias counts for picking only.
DEVICE Choice pick_in_groups(const Logits& logits, const float* bias) {
    constexpr int GROUP_SIZE = EXPERTS / (EXPERT_GROUPS ? EXPERT_GROUPS : 1);
    int lane = threadIdx.x % 32;
    Keys keys;
    UNROLL for (int i = 0; i < LOGITS_PER_LANE; i++)
        keys[i] = lane + 32 * i < EXPERTS ? max(to_rank(logistic(logits[i]) + bias[lane + 32 * i]), 1u) : 0;
    Keys groups = {};
    UNROLL for (int group = 0; group < EXPERT_GROUPS; group++) {
        Keys inside;
        UNROLL for (int i = 0; i < LOGITS_PER_LANE; i++) inside[i] = (lane + 32 * i) / GROUP_SIZE == group ? keys[i] : 0;
        float best = take_best(inside).weight, both = best + take_best(inside).weight;
        if (lane == group % 32) groups[group / 32] = max(to_rank(both), 1u);
    }
    Keys kept = {};
    UNROLL for (int round = 0; round < KEPT_GROUPS; round++) {
        int group = take_best(groups).expert;
        UNROLL for (int i = 0; i < LOGITS_PER_LANE; i++) kept[i] = (lane + 32 * i) / GROUP_SIZE == group ? keys[i] : kept[i];
    }
    Choice choice = {};
    UNROLL for (int slot = 0; slot < PICKS; slot++)
        if (int expert = take_best(kept).expert; slot == lane) choice.expert = expert;
    UNROLL for (int i = 0; i < LOGITS_PER_LANE; i++)
        if (float logit = __shfl_sync(ALL_LANES, logits[i], choice.expert); lane < PICKS && choice.expert / 32 == i) choice.weight = logistic(logit);
    float total = NORMALIZE_ROUTING ? sum_over<32>(choice.weight) + 1e-20f : 1;
    return {choice.expert, choice.weight * ROUTING_SCALE / total};
}

// The shared expert is that of rank `sharer`. If `load` is set, it counts each routed expert's tokens.
DEVICE Choice choose_experts(const Logits& logits, const float* bias, int sharer, u32* load) {
    Choice choice = EXPERT_GROUPS ? pick_in_groups(logits, bias) : pick_by_softmax(logits);
    if (load && threadIdx.x % 32 < PICKS) atomicAdd(load + choice.expert * COUNTER_STRIDE, 1);
    float gate = SHARED_GATED ? logistic(__shfl_sync(ALL_LANES, logits[LOGITS_PER_LANE - 1], EXPERTS % 32)) : 1;
    return SHARED_EXPERT && threadIdx.x % 32 == PICKS ? Choice{EXPERTS + sharer, gate} : choice;
}

// The router's product, as gemm.cu leaves it.
struct Router {
    const float* logits;  // `parts` partial sums a token
    const float* bias;
    u32* load;
    int parts;
    int final_layer;  // where only the tokens that are read matter

    DEVICE bool wants(const Step* step, int token) const { return token < step->tokens && (!final_layer || step->token[token].is_read); }

    DEVICE Choice choose(u64 token, int sharer) const {
        Logits sums = {};
        const float* first = logits + token * parts * ROUTER_WIDTH + threadIdx.x % 32;
        UNROLL for (int part = 0; part < MAX_PARTS; part++)
            UNROLL for (int i = 0; i < LOGITS_PER_LANE; i++) sums[i] += part < parts ? first[part * ROUTER_WIDTH + 32 * i] : 0.0f;
        return choose_experts(sums, bias, sharer, load);
    }
};
