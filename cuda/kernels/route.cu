// Puts each token on the lists of those of its experts that this rank holds. One warp a token.
#include "router.cuh"

struct Arguments : Launch {
    Router router;
    Lists lists;
    u32* slots_here;
};

// A wide router needs the registers to have its logits' parts in flight together.
KERNEL __launch_bounds__(512, EXPERTS > 256 ? 1 : 4) route(ARGUMENTS a) {
    a.admit_next();
    u32 token = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
    bool real = a.router.wants(a.step, token);
    a.await_inputs();
    // Ranks that hold the same tokens take turns at the shared expert.
    u32 here = real ? a.lists.add(token, a.router.choose(token, token % RANKS)) : 0;
    if (RANKS > 1 && threadIdx.x % 32 == 0 && token < a.lists.capacity) a.slots_here[token] = here;
}
