// Causal flash attention over the paged cache for chunks of several tokens.
//
// Persistent blocks take tiles of 192 query rows, costliest first, and walk the keys 128 at a time.
// Three warpgroups take 64 rows each, so that one's softmax runs beside the others' products; a
// fourth loads. Heads of 256 leave registers for two warpgroups and 64 keys.
#include "rotary.cuh"
#include "step.cuh"
#include "wgmma.cuh"

constexpr int ROWS = PREFILL_ROWS, KEYS = PREFILL_KEYS, STAGES = PREFILL_STAGES, PAGES = KEYS / PAGE_TOKENS;
constexpr int MULTIPLIERS = 2 * ROWS, THREADS = MULTIPLIERS + 128;
// Values are weighed up to 128 channels at a time.
constexpr int SPANS = div_ceil(HEAD_DIM, 128), SUMS = HEAD_DIM / SPANS / 2;
constexpr int SLAB = KEYS * LINE, BUFFER = HEAD_BLOCKS * SLAB;

struct Arguments : Launch {
    Rotary rotary;
    const bf16* qkv;
    const u8* cache;
    float *means, *masses;  // for tiles in parts, as in decode.cu
    Operand output;
    int final_layer;
};

// Keys and values take turns in one ring.
struct Shared {
    Barrier full[STAGES], empty[STAGES];
    Eight frequencies[PAIRED_LANES], query_norm[HEAD_LANES];
};

DEVICE u32 stage(int slot) { return shared_address(dynamic_shared()) + slot * BUFFER; }
DEVICE u8* own_queries(int warpgroup) { return dynamic_shared() + STAGES * BUFFER + warpgroup * HEAD_BLOCKS * BLOCK; }

DEVICE int position(const Tile& tile, int row) { return tile.cached + (tile.first_row + min(row, tile.rows - 1)) / GROUP; }

// The first block of keys of one of the tile's parts.
DEVICE int first_block(const Tile& tile, int part) { return (position(tile, ROWS) / KEYS + 1) * part / tile.parts; }

struct Query {
    u32 token, channel;

    DEVICE const bf16* in(const bf16* qkv) const { return qkv + (u64)token * QKV_WIDTH + channel; }
};

DEVICE Query query(const Tile& tile, int kv_head, int row) {
    u32 packed = tile.first_row + min(row, tile.rows - 1);
    return {tile.first_token + packed / GROUP, (kv_head * GROUP + packed % GROUP) * HEAD_DIM};
}

// Deals the tiles to the blocks back and forth, which evens out their falling costs.
template <class Take>
DEVICE void each_tile(const Arguments& a, Take take) {
    const Tile* tiles = a.final_layer ? a.step->read_tile : a.step->tile;
    int count = (a.final_layer ? a.step->read_tiles : a.step->tiles) * KV_HEADS;
    for (int round = 0;; round++) {
        int index = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
        if (index >= count) return;
        take(tiles[index / KV_HEADS], index % KV_HEADS);
    }
}

DEVICE void load_cache(const Arguments& a, Shared& shared) {
    Ring ring;
    each_tile(a, [&](Tile tile, int kv_head) {
        const int* pages = a.step->page + tile.first_page;
        int last = position(tile, ROWS) / PAGE_TOKENS;
        ROLLED for (int page = PAGES * first_block(tile, tile.part), end = PAGES * first_block(tile, tile.part + 1); page < end; page += PAGES) {
            // Past the last page, that page stands in: its keys are masked and its values finite.
            const u8* from[2] = {a.cache + page_offset(pages[page], kv_head),
                                 a.cache + page_offset(pages[min(page + 1, last)], kv_head)};
            ROLLED for (int offset = 0; offset <= VALUES; offset += VALUES, ring.advance(STAGES)) {
                shared.empty[ring.slot].wait(ring.lap ^ 1);
                shared.full[ring.slot].expect(BUFFER);
                UNROLL for (int i = 0; i < PAGES * HEAD_BLOCKS; i++)
                    copy_bulk(stage(ring.slot) + i * BLOCK, from[i % PAGES] + offset + i / PAGES * BLOCK, BLOCK, shared.full[ring.slot], read_again());
            }
        }
    });
}

// Norms and rotates a warpgroup's queries into shared memory. Four threads take a row, and each
// holds both channels of its pairs.
DEVICE void prepare_queries(const Arguments& a, const Shared& shared, const Tile& tile, int kv_head, int warpgroup) {
    constexpr int PIECES = HEAD_LANES / 4, PAIRED = PAIRED_LANES / 4;
    uint4 packed[2][PIECES];
    auto piece = [](int i) { return 4 * i + threadIdx.x % 4; };
    UNROLL for (int h = 0; h < 2; h++)
        UNROLL for (int i = 0; i < PIECES; i++) packed[h][i] = ((const uint4*)query(tile, kv_head, product_row() + 8 * h).in(a.qkv))[piece(i)];
    UNROLL for (int h = 0; h < 2; h++) {
        int row = product_row() + 8 * h, at = position(tile, row);
        float squares = 0;
        UNROLL for (int i = 0; i < PIECES; i++) squares += Eight::from_bf16(packed[h][i]).squares();
        float factor = a.rotary.query_norm ? inverse_rms(sum_over<4>(squares)) : 1;
        auto normed = [&](int i) {
            Eight x = Eight::from_bf16(packed[h][i]).times(factor), norm = shared.query_norm[piece(i)];
            UNROLL for (int c = 0; c < 8; c++) x.at[c] *= norm.at[c];
            return x;
        };
        auto keep = [&](int i, const Eight& x) { *(uint4*)(own_queries(warpgroup) + key_offset(row % 64, piece(i))) = x.to_bf16(); };
        UNROLL for (int i = 0; i < PAIRED; i++) {
            Eight x = normed(i), y = normed(i + PAIRED), frequency = shared.frequencies[piece(i)];
            UNROLL for (int c = 0; c < 8; c++) {
                float2 by = turn(at, frequency.at[c]);
                float first = x.at[c], second = y.at[c];
                x.at[c] = first * by.x - second * by.y, y.at[c] = second * by.x + first * by.y;
            }
            keep(i, x), keep(i + PAIRED, y);
        }
        UNROLL for (int i = 2 * PAIRED; i < PIECES; i++) keep(i, normed(i));
    }
    fence_before_barrier();
    meet(1 + warpgroup, 128);
}

// The running softmax of a thread's two rows.
struct Softmax {
    float reference[2] = {MINUS_INFINITY, MINUS_INFINITY}, total[2] = {};

    // Turns scores into weights. A row sees the first `visible + 1` keys, counted from the thread's first.
    DEVICE void weigh(float (&scores)[KEYS / 2], float (&sum)[SPANS][SUMS], bool masked, int visible_0, int visible_1) {
        float most[4] = {MINUS_INFINITY, MINUS_INFINITY, MINUS_INFINITY, MINUS_INFINITY}, added[4] = {};
        UNROLL for (int i = 0; i < KEYS / 2; i++) {
            if (masked && i / 4 * 8 + i % 2 > (i / 2 % 2 ? visible_1 : visible_0)) scores[i] = MINUS_INFINITY;
            most[i % 4] = fmaxf(most[i % 4], scores[i]);
        }
        float best[2] = {fmaxf(most[0], most[1]) * EXPONENT, fmaxf(most[2], most[3]) * EXPONENT};
        // It runs at most once. As an `if`, its instructions would be issued even when it does not.
        while (__any_sync(ALL_LANES, best[0] > reference[0] + HEADROOM || best[1] > reference[1] + HEADROOM)) {
            UNROLL for (int h = 0; h < 2; h++) {
                float next = fmaxf(reference[h], max_over<4>(best[h])), correction = power_of_two(reference[h] - next);
                reference[h] = next, total[h] *= correction;
                UNROLL for (int span = 0; span < SPANS; span++)
                    UNROLL for (int i = 0; i < SUMS / 2; i++) sum[span][i / 2 * 4 + 2 * h + i % 2] *= correction;
            }
        }
        UNROLL for (int i = 0; i < KEYS / 2; i++) added[i % 4] += scores[i] = power_of_two(fmaf(scores[i], EXPONENT, -reference[i / 2 % 2]));
        total[0] += added[0] + added[1], total[1] += added[2] + added[3];
    }
};

// Stores a span of the thread's row h.
DEVICE void store(const Arguments& a, const Tile& tile, int kv_head, float (&sum)[SUMS], const Softmax& softmax, int h, int span) {
    bool real = product_row() + 8 * h < tile.rows;
    float total = sum_over<4>(softmax.total[h]), factor = reciprocal(total);
    Query to = query(tile, kv_head, product_row() + 8 * h);
    int first_piece = 16 * span + threadIdx.x % 4;
    if (GATED) UNROLL for (int group = 0; group < SUMS / 16; group++) {
        Eight gates = load_gates(a.qkv + (u64)to.token * QKV_WIDTH, to.channel / HEAD_DIM, first_piece + 4 * group);
        UNROLL for (int i = 0; i < 8; i++) sum[16 * group + 4 * (i / 2) + 2 * h + i % 2] *= gates.at[i];
    }
    if (tile.parts > 1) {
        u64 head = (u64)(a.step->token[to.token].first_split + tile.part) * HEADS + to.channel / HEAD_DIM;
        if (!real) return;
        UNROLL for (int group = 0; group < SUMS / 16; group++)
            ((Eight*)a.means)[head * HEAD_LANES + first_piece + 4 * group] = channels(sum, h, group).times(factor);
        if (threadIdx.x % 4 == 0) a.masses[head] = softmax.reference[h] + __log2f(total);
    } else if (a.output.scales) {
        store_operand<HEAD_IS_SPAN>(sum, h, factor, a.output, to.token, to.channel + 128 * span, QUERY_WIDTH, real);
    } else {
        store_operand<false>(sum, h, factor, a.output, to.token, to.channel + 128 * span, QUERY_WIDTH, real);
    }
}

DEVICE void attend(const Arguments& a, Shared& shared, int warpgroup) {
    Ring ring;
    // Runs the products that `issue` makes of the next stage, into `results`.
    auto use_stage = [&](auto& results, auto issue) {
        shared.full[ring.slot].wait(ring.lap);
        begin_products();
        issue(stage(ring.slot));
        commit_products();
        UNROLL for (auto& result : results) await_products(result);
        if (threadIdx.x % 32 == 0) shared.empty[ring.slot].arrive();
        ring.advance(STAGES);
    };
    each_tile(a, [&](Tile tile, int kv_head) {
        prepare_queries(a, shared, tile, kv_head, warpgroup);
        float sum[SPANS][SUMS] = {};
        Softmax softmax;
        int block = __shfl_sync(ALL_LANES, first_block(tile, tile.part), 0);
        int end = __shfl_sync(ALL_LANES, first_block(tile, tile.part + 1), 0);
        int unmasked = __shfl_sync(ALL_LANES, min(end, (position(tile, warpgroup * 64) + 1) / KEYS), 0);
        auto take_block = [&](bool masked) {
            float products[1][KEYS / 2], (&scores)[KEYS / 2] = products[0];
            use_stage(products, [&](u32 keys) {
                u64 queries = describe(shared_address(own_queries(warpgroup)));
                UNROLL for (int k = 0; k < HEAD_DIM / 16; k++)
                    multiply<false>(scores, queries + ((k / 4 * BLOCK + k % 4 * 32) >> 4), describe(keys) + ((k / 4 * SLAB + k % 4 * 32) >> 4), k);
            });
            int first = block * KEYS + threadIdx.x % 4 * 2;
            softmax.weigh(scores, sum, masked, position(tile, product_row()) - first, position(tile, product_row() + 8) - first);
            u32 weights[KEYS / 16][4];
            UNROLL for (int i = 0; i < KEYS / 4; i++) weights[i / 4][i % 4] = pack_bf16(scores[2 * i], scores[2 * i + 1]);
            use_stage(sum, [&](u32 values) {
                UNROLL for (int span = 0; span < SPANS; span++)
                    UNROLL for (int k = 0; k < KEYS / 16; k++) multiply(sum[span], weights[k], describe(values, SLAB) + ((2 * span * SLAB + k * 16 * LINE) >> 4));
            });
        };
        ROLLED for (; block < unmasked; block++) take_block(false);
        ROLLED for (; block < end; block++) take_block(true);

        UNROLL for (int i = 0; i < 2 * SPANS; i++) store(a, tile, kv_head, sum[i / 2], softmax, i % 2, i / 2);
    });
}

KERNEL __launch_bounds__(THREADS, 1) prefill(ARGUMENTS a) {
    __shared__ Shared shared;
    int warp = warp_index();
    if (threadIdx.x < HEAD_DIM) ((float*)shared.query_norm)[threadIdx.x] = a.rotary.query_norm ? a.rotary.query_norm[threadIdx.x] : 1;
    if (threadIdx.x < ROTARY_PAIRS) ((float*)shared.frequencies)[threadIdx.x] = a.rotary.frequencies[threadIdx.x];
    if (threadIdx.x < STAGES) shared.full[threadIdx.x].init(1), shared.empty[threadIdx.x].init(MULTIPLIERS / 32), publish_barriers();
    __syncthreads();
    // Decode attention follows, and runs beside this kernel on the strength of its wait.
    a.await_inputs();
    a.admit_next();
    if (warp < MULTIPLIERS / 32) {
        take_registers<SPANS == 1 ? 160 : 232>();
        attend(a, shared, warp / 4);
    } else {
        give_up_registers<32>();
        if (warp % 4 == 0 && one_lane()) load_cache(a, shared);
    }
}
