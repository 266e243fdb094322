// Attention over the compressed cache, for lone tokens and longer chunks alike.
//
// A tile is 64 query rows: some heads of some neighbouring tokens. Each block follows a chain of
// runs, which the host has cut to equal costs. One warpgroup keeps the queries in registers, scores
// a page, and writes the weights over the page's rotary channels. Two more add up half of the
// channels each. So shared memory is left for three pages: one scored, one summed and one on its way.
#include "latent.cuh"
#include "step.cuh"
#include "wgmma.cuh"

constexpr int ROWS = LATENT_ROWS, STAGES = LATENT_STAGES;
constexpr int HEAD_TILES = div_ceil(HEADS, ROWS), TILE_HEADS = div_ceil(HEADS, HEAD_TILES);
constexpr int SPANS = COMPRESSED / 2 / 128;
// Steps of 16 channels. Registers have no room for the queries' last few, which lie behind the pages.
constexpr int STEPS = HEAD_DIM / 16, HELD_STEPS = STEPS - LATENT_SHARED_STEPS, PIECE_COLUMN = ROWS * 16;

struct Arguments : Launch {
    bf16* heads;
    const u8* cache;
    bf16* means;    // for each row of a run that is one of several
    float* masses;  // their total weights, as powers of two
};

// Its size keeps the stages aligned, as no room is left to align them.
struct alignas(1024) Shared {
    Barrier landed[STAGES], weighed[STAGES];
    // A row's sum is multiplied by a power of two before a page is added, and normalised after a run's last.
    u8 exponent[STAGES][ROWS];
    float normaliser[STAGES][ROWS];
};

DEVICE u8* stage(int slot) { return dynamic_shared() + slot * LATENT_PAGE; }
DEVICE int own_row(int h) { return product_row() % ROWS + 8 * h; }

DEVICE int head_of(int head_tile, int row) { return head_tile * TILE_HEADS + row % TILE_HEADS; }
DEVICE bool exists(const Run& run, int head_tile, int row) { return row / TILE_HEADS < run.tokens && head_of(head_tile, row) < HEADS; }
DEVICE bf16* place(const Arguments& a, const Run& run, int head_tile, int row) {
    return head_row(a.heads, run.token + row / TILE_HEADS, head_of(head_tile, row));
}
DEVICE u64 result_row(int result, int head_tile, int row) { return (result * HEAD_TILES + head_tile) * ROWS + row; }

// Calls `take` with each of the block's runs and its count of pages.
template <class Take>
DEVICE void each_run(const Arguments& a, Take take) {
    int index = blockIdx.x / HEAD_TILES;
    do {
        const Run& run = a.step->run[index];
        take(run, __shfl_sync(ALL_LANES, run.pages, 0));
        index = __shfl_sync(ALL_LANES, run.next, 0);
    } while (index);
}

// One thread's way through the same pages, ahead of their use.
struct Loader {
    int at, end, next_run;
    bool alone;

    DEVICE void enter(const Run& run) { at = run.first_page, end = at + run.pages, next_run = run.next, alone = run.alone; }

    // Negative after the last. It asks L2 for the queries of each run that it comes to.
    DEVICE int next(const Arguments& a) {
        if (at == end && next_run) {
            const Run& run = a.step->run[next_run];
            int head_tile = blockIdx.x % HEAD_TILES;
            enter(run);
            prefetch(place(a, run, head_tile, 0), run.tokens * min(TILE_HEADS, HEADS - head_of(head_tile, 0)) * HEAD_DIM * 2);
        }
        return at < end ? a.step->page[at++] : -1;
    }

    DEVICE void load(const Arguments& a, Shared& shared, int page, int slot) const {
        if (page < 0) return;
        shared.landed[slot].expect(LATENT_PAGE);
        copy_bulk(shared_address(stage(slot)), a.cache + (u64)page * LATENT_PAGE, LATENT_PAGE, shared.landed[slot], alone ? read_once() : read_again());
    }
};

DEVICE void score(const Arguments& a, Shared& shared) {
    Ring ring;
    int head_tile = blockIdx.x % HEAD_TILES, quad = threadIdx.x % 4;
    each_run(a, [&](const Run& run, int pages) {
        u32 queries[STEPS][4];
        UNROLL for (int h = 0; h < 2; h++) load_row(queries, h, place(a, run, head_tile, exists(run, head_tile, own_row(h)) ? own_row(h) : 0));
        UNROLL for (int i = 0; i < 4 * LATENT_SHARED_STEPS; i++)
            ((u32*)(stage(STAGES) + i / 2 * PIECE_COLUMN + own_row(i % 2) * 16))[quad] = queries[HELD_STEPS + i / 4][i % 4];
        int keys = __shfl_sync(ALL_LANES, run.keys, 0);
        fence_before_barrier(), meet(1, 128);

        float reference[2] = {MINUS_INFINITY, MINUS_INFINITY}, total[2] = {};
        ROLLED for (; pages; pages--, keys -= PAGE_TOKENS, ring.advance(STAGES)) {
            float scores[PAGE_TOKENS / 2];
            u64 page = describe(shared_address(stage(ring.slot))), rest = describe_pieces(shared_address(stage(STAGES)), PIECE_COLUMN);
            shared.landed[ring.slot].wait(ring.lap);
            begin_products();
            UNROLL for (int k = 0; k < LATENT_SHARED_STEPS; k++) multiply<false>(scores, rest + (2 * k * PIECE_COLUMN >> 4), page + depth_step(HELD_STEPS + k), k);
            UNROLL for (int k = 0; k < HELD_STEPS; k++) multiply<COLUMNS_IN_LINES>(scores, queries[k], page + depth_step(k));
            commit_products();
            await_products(scores);
            // No warp may write weights while another reads the rotary channels.
            meet(1, 128);

            if (keys < PAGE_TOKENS) UNROLL for (int i = 0; i < PAGE_TOKENS / 2; i++)
                if (i / 4 * 8 + 2 * quad + i % 2 >= keys + own_row(i / 2 % 2) / TILE_HEADS) scores[i] = MINUS_INFINITY;
            UNROLL for (int h = 0; h < 2; h++) {
                float best = MINUS_INFINITY, added = 0;
                UNROLL for (int i = 2 * h; i < PAGE_TOKENS / 2; i += 4) best = fmaxf(best, fmaxf(scores[i], scores[i + 1]));
                best = max_over<4>(best) * EXPONENT;
                float next = best > reference[h] + HEADROOM ? ceilf(best) : reference[h];
                u32 exponent = fmaxf(127 + (reference[h] - next), 0);
                UNROLL for (int j = 0; j < PAGE_TOKENS / 8; j++) {
                    float first = power_of_two(fmaf(scores[4 * j + 2 * h], EXPONENT, -next));
                    float second = power_of_two(fmaf(scores[4 * j + 2 * h + 1], EXPONENT, -next));
                    added += first + second;
                    ((u32*)(stage(ring.slot) + TURNED_BLOCK + swizzled(own_row(h), j)))[quad] = pack_bf16(first, second);
                }
                reference[h] = next, total[h] = fmaf(total[h], __uint_as_float(exponent << 23), added);
                shared.exponent[ring.slot][own_row(h)] = exponent;
            }
            if (pages == 1) UNROLL for (int h = 0; h < 2; h++) {
                float whole = sum_over<4>(total[h]);
                shared.normaliser[ring.slot][own_row(h)] = reciprocal(whole);
                if (run.result >= 0) a.masses[result_row(run.result, head_tile, own_row(h))] = reference[h] + __log2f(whole);
            }
            fence_before_barrier();
            shared.weighed[ring.slot].arrive();
        }
    });
}

// The first thread of the first half loads too.
DEVICE void add_up(const Arguments& a, Shared& shared, int half) {
    Ring ring;
    Loader loader;
    bool loads = threadIdx.x == 128;
    loader.enter(a.step->run[blockIdx.x / HEAD_TILES]);
    if (loads) ROLLED for (int slot = 0; slot < STAGES; slot++) loader.load(a, shared, loader.next(a), slot);
    each_run(a, [&](const Run& run, int pages) {
        if (!pages) return;
        float sum[SPANS][64] = {}, normaliser[2];
        ROLLED for (; pages; pages--, ring.advance(STAGES)) {
            int page = loads ? loader.next(a) : -1;
            shared.weighed[ring.slot].wait(ring.lap);
            u32 exponents[2] = {shared.exponent[ring.slot][own_row(0)], shared.exponent[ring.slot][own_row(1)]};
            if (__any_sync(ALL_LANES, exponents[0] != 127 || exponents[1] != 127))
                UNROLL for (int i = 0; i < SPANS * 64; i++) sum[i / 64][i % 64] *= __uint_as_float(exponents[i / 2 % 2] << 23);
            u32 staged = shared_address(stage(ring.slot));
            u64 weights = describe(staged + TURNED_BLOCK), values = describe(staged + half * (TURNED_BLOCK / 2), BLOCK);
            begin_products();
            UNROLL for (int k = 0; k < PAGE_TOKENS / 16; k++)
                UNROLL for (int span = 0; span < SPANS; span++)
                    multiply<false, DEPTH_IN_LINES>(sum[span], weights + depth_step(k), values + ((2 * span * BLOCK + k * 16 * LINE) >> 4), true);
            commit_products();
            UNROLL for (int span = 0; span < SPANS; span++) await_products(sum[span]);
            UNROLL for (int h = 0; h < 2; h++) normaliser[h] = shared.normaliser[ring.slot][own_row(h)];
            meet(2, 256);
            loader.load(a, shared, page, ring.slot);
        }
        UNROLL for (int h = 0; h < 2; h++) {
            bf16* row = place(a, run, blockIdx.x % HEAD_TILES, own_row(h));
            if (!exists(run, blockIdx.x % HEAD_TILES, own_row(h))) continue;
            if (run.result >= 0) row = a.means + result_row(run.result, blockIdx.x % HEAD_TILES, own_row(h)) * COMPRESSED;
            uint4* first = (uint4*)(row + half * (COMPRESSED / 2)) + threadIdx.x % 4;
            UNROLL for (int group = 0; group < 4 * SPANS; group++) first[4 * group] = channels(sum[group / 4], h, group % 4).times(normaliser[h]).to_bf16();
        }
    });
}

KERNEL __launch_bounds__(LATENT_THREADS, 1) attend_latent(ARGUMENTS a) {
    __shared__ Shared shared;
    a.admit_next();
    if (threadIdx.x < STAGES) shared.landed[threadIdx.x].init(1), shared.weighed[threadIdx.x].init(128), publish_barriers();
    __syncthreads();
    a.await_inputs();
    if (int warpgroup = warp_index() / 4; warpgroup == 0) {
        take_registers<184>();
        score(a, shared);
    } else {
        give_up_registers<160>();
        add_up(a, shared, warpgroup - 1);
    }
}

// Joins the results of tokens that have several runs. The last of them starts a chain, so there
// is a thread for each eight channels of each row of each block above.
KERNEL join_runs(ARGUMENTS a) {
    constexpr int IN_FLIGHT = 8;
    a.admit_next();
    u32 index = blockIdx.x * blockDim.x + threadIdx.x, piece = index % (COMPRESSED / 8);
    u32 row = index / (COMPRESSED / 8) % ROWS, block = index / (COMPRESSED / 8) / ROWS, head_tile = block % HEAD_TILES;
    Run run = a.step->run[block / HEAD_TILES];
    a.await_inputs();
    if (!run.joins || !exists(run, head_tile, row)) return;
    float reference = MINUS_INFINITY, total = 0;
    Eight sum = {};
    for (int done = 0; done < run.joins; done += IN_FLIGHT) {
        uint4 means[IN_FLIGHT];
        float masses[IN_FLIGHT];
        UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
            u64 from = result_row(run.result - min(done + i, run.joins - 1), head_tile, row);
            means[i] = __ldcg((const uint4*)(a.means + from * COMPRESSED) + piece), masses[i] = __ldcg(a.masses + from);
        }
        UNROLL for (int i = 0; i < IN_FLIGHT && done + i < run.joins; i++) {
            float next = fmaxf(reference, masses[i]), kept = power_of_two(reference - next), share = power_of_two(masses[i] - next);
            Eight mean = Eight::from_bf16(means[i]);
            UNROLL for (int c = 0; c < 8; c++) sum.at[c] = fmaf(sum.at[c], kept, share * mean.at[c]);
            reference = next, total = fmaf(total, kept, share);
        }
    }
    ((uint4*)place(a, run, head_tile, row))[piece] = sum.times(reciprocal(total)).to_bf16();
}
