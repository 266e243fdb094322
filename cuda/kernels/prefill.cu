// Causal flash attention over the paged cache for chunks of several tokens.
//
// Persistent blocks take tiles of 128 query rows, costliest first, and walk the keys 128 at a time.
// Two warpgroups take turns on the tensor cores, so that one's softmax runs beside the other's
// products; a third loads.
#include "layout.cuh"
#include "step.cuh"
#include "wgmma.cuh"

#ifndef PSTAGES
#define PSTAGES 3
#endif
constexpr int ROWS = 128, KEYS = 128, STAGES = PSTAGES, MULTIPLIERS = 256, THREADS = 384;
constexpr int SLAB = 128 * LINE, BUFFER = HEAD_BLOCKS * SLAB;
constexpr float EXPONENT = ATTENTION_SCALE * LOG2_E;

// A row keeps its reference score until one passes it by so many powers of two. That spares most
// rescaling, and costs no precision in floating point.
constexpr float HEADROOM = 8;

struct Arguments : Launch {
    const bf16* qkv;
    const u8* cache;
    Operand output;
};

struct Queue {
    Barrier full[STAGES], empty[STAGES];
};

struct Shared {
    Barrier queries_full, queries_empty;
    Queue keys, values;
};

DEVICE u32 queries_address() { return shared_address(dynamic_shared()); }
DEVICE u32 keys_address(int slot) { return queries_address() + (1 + slot) * BUFFER; }
DEVICE u32 values_address(int slot) { return keys_address(STAGES + slot); }

DEVICE int position(const Tile& tile, int row) { return tile.cached + (tile.first_row + min(row, tile.rows - 1)) / GROUP; }

// A query row's first element in rows of the given width.
DEVICE u64 element(const Tile& tile, int kv_head, int row, int width) {
    u32 packed = tile.first_row + min(row, tile.rows - 1);
    return (u64)(tile.first_token + packed / GROUP) * width + (kv_head * GROUP + packed % GROUP) * HEAD_DIM;
}

// Deals the tiles to the blocks back and forth, which evens out their falling costs.
template <class Take>
DEVICE void each_tile(const Step* step, Take take) {
    int count = step->tiles * KV_HEADS;
    for (int round = 0;; round++) {
        int index = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
        if (index >= count) return;
        take(step->tile[index / KV_HEADS], index % KV_HEADS, round % 2);
    }
}

DEVICE void load_cache(const Arguments& a, Shared& shared) {
    Ring ring;
    each_tile(a.step, [&](Tile tile, int kv_head, int) {
        const int* pages = a.step->page + tile.first_page;
        int last = position(tile, ROWS) / PAGE_TOKENS;
        ROLLED for (int page = 0; page <= last; page += 2, ring.advance(STAGES)) {
            // Past the last page, that page stands in: its keys are masked and its values finite.
            const u8* from[2] = {a.cache + page_offset(pages[page], kv_head),
                                 a.cache + page_offset(pages[min(page + 1, last)], kv_head)};
            auto load = [&](Queue& queue, u32 to, int offset) {
                queue.empty[ring.slot].wait(ring.lap ^ 1);
                queue.full[ring.slot].expect(BUFFER);
                UNROLL for (int i = 0; i < 2 * HEAD_BLOCKS; i++)
                    copy_bulk(to + i * BLOCK, from[i % 2] + offset + i / 2 * BLOCK, BLOCK, queue.full[ring.slot], read_again());
            };
            load(shared.keys, keys_address(ring.slot), 0);
            load(shared.values, values_address(ring.slot), VALUES);
        }
    });
}

// Two warps: eight threads a line.
DEVICE void load_queries(const Arguments& a, Shared& shared) {
    each_tile(a.step, [&](Tile tile, int kv_head, int lap) {
        shared.queries_empty.wait(lap ^ 1);
        int piece = threadIdx.x % 8;
        _Pragma("unroll 2") for (int row = threadIdx.x % 64 / 8; row < ROWS; row += 8) {
            const bf16* from = a.qkv + element(tile, kv_head, row, QKV_WIDTH) + piece * 8;
            UNROLL for (int i = 0; i < HEAD_BLOCKS; i++) copy_16(queries_address() + i * SLAB + swizzled(row, piece), from + i * 64);
        }
        shared.queries_full.arrive_after_copies();
    });
    await_copies();
}

// The running softmax of a thread's two rows.
struct Softmax {
    float reference[2] = {MINUS_INFINITY, MINUS_INFINITY}, total[2] = {}, correction[2];

    // Turns scores into weights. A row sees the first `visible + 1` keys, counted from the thread's first.
    DEVICE void weigh(float (&scores)[KEYS / 2], bool masked, int visible_0, int visible_1) {
        if (masked)
            UNROLL for (int i = 0; i < KEYS / 2; i++)
                if (i / 4 * 8 + i % 2 > (i / 2 % 2 ? visible_1 : visible_0)) scores[i] = MINUS_INFINITY;
        UNROLL for (int h = 0; h < 2; h++) {
            float most[2] = {scores[2 * h], scores[2 * h + 1]}, sum[2] = {};
            UNROLL for (int i = 2; i < KEYS / 4; i++) most[i % 2] = fmaxf(most[i % 2], scores[i / 2 * 4 + 2 * h + i % 2]);
            float best = max_over<4>(fmaxf(most[0], most[1])) * EXPONENT;
            float next = best > reference[h] + HEADROOM ? best : reference[h];
            correction[h] = power_of_two(reference[h] - next);
            reference[h] = next;
            UNROLL for (int i = 0; i < KEYS / 4; i++) {
                float& score = scores[i / 2 * 4 + 2 * h + i % 2];
                score = power_of_two(fmaf(score, EXPONENT, -next));
                sum[i % 2] += score;
            }
            total[h] = total[h] * correction[h] + sum[0] + sum[1];
        }
    }
};

DEVICE void await_turn(int warpgroup) { asm volatile("bar.sync %0, %1;" ::"r"(1 + warpgroup), "n"(MULTIPLIERS) : "memory"); }
DEVICE void pass_turn(int warpgroup) { asm volatile("bar.arrive %0, %1;" ::"r"(2 - warpgroup), "n"(MULTIPLIERS) : "memory"); }

DEVICE void attend(const Arguments& a, Shared& shared, int warpgroup) {
    Ring key_ring, value_ring;
    auto release = [](Barrier& empty) {
        if (threadIdx.x % 32 == 0) empty.arrive();
    };
    if (warpgroup == 1) pass_turn(warpgroup);
    each_tile(a.step, [&](Tile tile, int kv_head, int lap) {
        float scores[KEYS / 2], sum[HEAD_DIM / 2] = {};
        u32 weights[KEYS / 4];
        Softmax softmax;
        int last = __shfl_sync(ALL_LANES, position(tile, ROWS) / KEYS, 0);
        int unmasked = __shfl_sync(ALL_LANES, (position(tile, warpgroup * 64) + 1) / KEYS, 0);
        int visible_0 = position(tile, product_row()) - threadIdx.x % 4 * 2;
        int visible_1 = position(tile, product_row() + 8) - threadIdx.x % 4 * 2;

        auto start_scores = [&] {
            await_turn(warpgroup);
            u64 queries = describe(queries_address() + warpgroup * BLOCK), keys = describe(keys_address(key_ring.slot));
            begin_products();
            UNROLL for (int k = 0; k < HEAD_DIM / 16; k++) {
                int offset = (k / 4 * SLAB + k % 4 * 32) >> 4;
                multiply<false>(scores, queries + offset, keys + offset, k);
            }
            commit_products();
        };
        auto await_keys = [&] { shared.keys.full[key_ring.slot].wait(key_ring.lap); };
        auto weigh_scores = [&](int block, bool masked) {
            release(shared.keys.empty[key_ring.slot]);
            key_ring.advance(STAGES);
            if (block == last) release(shared.queries_empty);
            softmax.weigh(scores, masked, visible_0 - block * KEYS, visible_1 - block * KEYS);
            // This wait is a loop, which also keeps the compiler from awaiting the values before the softmax.
            pin(scores);
            if (block < last) await_keys();
        };
        auto pack_weights = [&] {
            UNROLL for (int i = 0; i < KEYS / 4; i++) weights[i] = pack_bf16(scores[2 * i], scores[2 * i + 1]);
        };
        auto start_values = [&] {
            shared.values.full[value_ring.slot].wait(value_ring.lap);
            u64 values = describe(values_address(value_ring.slot), SLAB);
            begin_products();
            UNROLL for (int k = 0; k < KEYS / 16; k++) multiply_registers(sum, weights + 4 * k, values + (k * 16 * LINE >> 4), true);
            commit_products();
        };
        auto finish_values = [&] {
            await_products<0>(sum);
            release(shared.values.empty[value_ring.slot]);
            value_ring.advance(STAGES);
        };

        shared.queries_full.wait(lap);
        await_keys();
        start_scores();
        pass_turn(warpgroup);
        await_products<0>(scores);
        weigh_scores(0, true);
        pack_weights();
        auto take_block = [&](int block, bool masked) {
            start_scores();
            start_values();
            pass_turn(warpgroup);
            await_products<1>(scores);
            weigh_scores(block, masked);
            finish_values();
            pack_weights();
            if (__any_sync(ALL_LANES, softmax.correction[0] != 1 || softmax.correction[1] != 1))
                UNROLL for (int i = 0; i < HEAD_DIM / 2; i++) sum[i] *= softmax.correction[i / 2 % 2];
        };
        int block = 1;
        ROLLED for (; block < unmasked; block++) take_block(block, false);
        ROLLED for (; block <= last; block++) take_block(block, true);
        start_values();
        finish_values();

        UNROLL for (int h = 0; h < 2; h++) {
            int row = product_row() + 8 * h;
            float factor = reciprocal(sum_over<4>(softmax.total[h]));
            u64 at = element(tile, kv_head, row, QUERY_WIDTH);
#if HEAD_DIM == 128
            if (a.output.scales) {
                store_fp8(sum, h, factor, a.output.values + at, a.output.scales + at / 128, row < tile.rows);
                continue;
            }
#endif
            store_bf16(sum, h, factor, (bf16*)a.output.values + at, row < tile.rows ? HEAD_DIM : 0);
        }
    });
    if (warpgroup == 0) await_turn(warpgroup);
}

KERNEL __launch_bounds__(THREADS, 1) prefill(ARGUMENTS a) {
    __shared__ Shared shared;
    int warp = warp_index();
    a.admit_next();
    if (threadIdx.x == 0) {
        shared.queries_full.init(64), shared.queries_empty.init(MULTIPLIERS / 32);
        for (int slot = 0; slot < STAGES; slot++) {
            shared.keys.full[slot].init(1), shared.keys.empty[slot].init(MULTIPLIERS / 32);
            shared.values.full[slot].init(1), shared.values.empty[slot].init(MULTIPLIERS / 32);
        }
        publish_barriers();
    }
    __syncthreads();
    a.await_inputs();
    if (warp < MULTIPLIERS / 32) {
        take_registers<232>();
        attend(a, shared, warp / 4);
    } else {
        give_up_registers<40>();
        if (warp % 4 >= 2) load_queries(a, shared);
        else if (warp % 4 == 0 && one_lane()) load_cache(a, shared);
    }
}
