// The lists by which a grouped product finds its rows.
//
// A shared expert is one more expert on every rank, and fills the last of a token's TOP_K slots.
#pragma once
#include "numbers.cuh"
#include "step.cuh"

constexpr int PICKS = TOP_K - SHARED_EXPERT, OWN_EXPERTS = LOCAL_EXPERTS - SHARED_EXPERT;
constexpr int COUNTER_STRIDE = COUNTER_BYTES / 4;

// One (token, slot) pair in an expert's list.
struct alignas(8) Assignment {
    int index;  // token * TOP_K + slot
    float weight;
};

struct alignas(8) Choice {
    int expert;  // rank r's shared expert is EXPERTS + r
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
        bool here = slot < PICKS && expert < OWN_EXPERTS;
        if (SHARED_EXPERT && slot == PICKS) here = choice.expert == EXPERTS + RANK, expert = OWN_EXPERTS;
        if (here) entries[expert * capacity + atomicAdd(counts + expert * COUNTER_STRIDE, 1)] = {int(row * TOP_K + slot), choice.weight};
        return __ballot_sync(ALL_LANES, here);
    }
};

// One block calls it.
DEVICE void clear_counts(int* counts) {
    for (int expert = threadIdx.x; expert < LOCAL_EXPERTS; expert += blockDim.x) counts[expert * COUNTER_STRIDE] = 0;
}
