// Puts each token on the lists of its experts. One warp a token.
//
// A list's order varies from run to run, but a row's product does not depend on its place.
#include "experts.cuh"
#include "step.cuh"

struct Arguments : Launch {
    const float* logits;  // `part_count` partial sums a token
    Lists lists;
    int part_count;
    int final_layer;  // where only the tokens that are read matter
};

KERNEL route(ARGUMENTS a) {
    a.admit_next();
    int token = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32;
    bool real = token < a.step->tokens && (!a.final_layer || a.step->token[token].is_read);
    a.await_inputs();
    if (!real) return;

    float logits[LOGITS_PER_LANE] = {};
    const float* parts = a.logits + (u64)token * a.part_count * ROUTER_WIDTH + lane;
    UNROLL for (int part = 0; part < MAX_PARTS; part++)
        UNROLL for (int i = 0; i < LOGITS_PER_LANE; i++)
            logits[i] += part < a.part_count ? parts[part * ROUTER_WIDTH + 32 * i] : 0.0f;
    Choice choice = choose_experts(logits);
    if (lane >= TOP_K) return;
    int place = atomicAdd(a.lists.counts + choice.expert * COUNTER_STRIDE, 1);
    a.lists.entries[choice.expert * a.lists.capacity + place] = {token * TOP_K + lane, choice.weight};
}
