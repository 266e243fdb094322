// Copies pages from one cache to another, or between a cache and a packed buffer. It belongs to no
// step. A unit is the wanted heads of one layer of one page, and blocks take it in spans.
#include "ptx.cuh"

constexpr int THREADS = PLAIN_THREADS, SPAN = COPIED_BYTES / 16;

// Sizes count pieces of 16 bytes.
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
    u32 first_layer, layers, unit_pieces;
    u32 whole_pages;  // if set, units are taken layer by layer, as they lie in memory
};

extern "C" __global__ void copy_pages(const __grid_constant__ Arguments a) {
    u32 spans = (a.unit_pieces + SPAN - 1) / SPAN, unit = blockIdx.x / spans, first = blockIdx.x % spans * SPAN + threadIdx.x;
    if (a.whole_pages) unit = unit % a.whole_pages * a.layers + unit / a.whole_pages;
    const uint4* from = a.from.at(unit, a.first_layer, a.layers) + first;
    uint4* to = a.to.at(unit, a.first_layer, a.layers) + first;
    uint4 pieces[SPAN / THREADS];
    UNROLL for (int i = 0; i < SPAN; i += THREADS)
        if (first + i < a.unit_pieces) pieces[i / THREADS] = from[i];
    UNROLL for (int i = 0; i < SPAN; i += THREADS)
        if (first + i < a.unit_pieces) to[i] = pieces[i / THREADS];
}
