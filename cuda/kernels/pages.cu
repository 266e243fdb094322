// Copies pages from one cache to another, or between a cache and a packed buffer. One block for
// each head of each layer of each page. It belongs to no step.
#include "ptx.cuh"

constexpr int THREADS = PLAIN_THREADS, IN_FLIGHT = 2;

struct Side {
    uint4* first;     // head of page 0 in layer 0
    const u32* page;  // null if packed
    u64 page_stride, layer_stride;

    DEVICE uint4* at(u32 unit, u32 first_layer, u32 layers) const {
        if (!page) return first + unit * page_stride;
        return first + page[(unit + first_layer) / layers] * page_stride + (unit + first_layer) % layers * layer_stride;
    }
};

// Sizes count pieces of 16 bytes. A unit is one layer of one page.
struct Arguments {
    Side from, to;
    u32 first_layer, layers, heads, head_pieces;
};

extern "C" __global__ void copy_pages(const __grid_constant__ Arguments a) {
    u32 unit = blockIdx.x / a.heads, first = blockIdx.x % a.heads * a.head_pieces + threadIdx.x;
    const uint4* from = a.from.at(unit, a.first_layer, a.layers) + first;
    uint4* to = a.to.at(unit, a.first_layer, a.layers) + first;
    for (u32 done = 0; done < a.head_pieces; done += IN_FLIGHT * THREADS) {
        uint4 pieces[IN_FLIGHT];
        UNROLL for (int i = 0; i < IN_FLIGHT; i++) pieces[i] = __ldcs(from + done + i * THREADS);
        UNROLL for (int i = 0; i < IN_FLIGHT; i++) __stcs(to + done + i * THREADS, pieces[i]);
    }
}
