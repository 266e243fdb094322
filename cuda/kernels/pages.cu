// Copies pages from one cache to another, or between a cache and a packed buffer. One block for
// each head of each layer of each page. It belongs to no step.
#include "ptx.cuh"

constexpr int THREADS = PLAIN_THREADS, MOST_PIECES = 2 * PAGE_TOKENS * HEAD_DIM * 2 / 16;

// Sizes count pieces of 16 bytes. A unit is one layer of one page.
struct Side {
    uint4* first;  // head of page 0 in layer 0
    u64 page_stride, layer_stride;  // the second is zero if units are packed
    u32 pages[LISTED_PAGES];

    DEVICE uint4* at(u32 unit, u32 first_layer, u32 layers) const {
        if (!layer_stride) return first + unit * page_stride;
        return first + pages[(unit + first_layer) / layers] * page_stride + (unit + first_layer) % layers * layer_stride;
    }
};

struct Arguments {
    Side from, to;
    u32 first_layer, layers, heads, head_pieces;
};

extern "C" __global__ void copy_pages(const __grid_constant__ Arguments a) {
    u32 unit = blockIdx.x / a.heads, first = blockIdx.x % a.heads * a.head_pieces + threadIdx.x;
    const uint4* from = a.from.at(unit, a.first_layer, a.layers) + first;
    uint4* to = a.to.at(unit, a.first_layer, a.layers) + first;
    uint4 pieces[MOST_PIECES / THREADS];
    UNROLL for (int i = 0; i < MOST_PIECES; i += THREADS)
        if (i < a.head_pieces) pieces[i / THREADS] = from[i];
    UNROLL for (int i = 0; i < MOST_PIECES; i += THREADS)
        if (i < a.head_pieces) to[i] = pieces[i / THREADS];
}
