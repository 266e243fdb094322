// Attention over the compressed cache, for lone tokens and longer chunks alike.
//
// A tile is 64 query rows: some heads of some neighbouring tokens. Each block follows a chain of
// runs, which the host has cut to equal costs. One warpgroup keeps the queries in registers, scores
// a page, and writes the weights over the page's rotary channels. Two more add up half of the
// channels each. So shared memory is left for three pages: one scored, one summed and one on its way.
// A run's queries come through the same ring, ahead of its pages.
#include "latent.cuh"
#include "step.cuh"
#include "wgmma.cuh"

constexpr int ROWS = LATENT_ROWS, STAGES = LATENT_STAGES;
constexpr int HEAD_TILES = div_ceil(HEADS, ROWS), TILE_HEADS = div_ceil(HEADS, HEAD_TILES);
constexpr int PIECES = COMPRESSED / 8, SPANS = COMPRESSED / 2 / 128;
// Steps of 16 channels. Registers have no room for the queries' last few, which lie behind the pages.
constexpr int STEPS = HEAD_DIM / 16, HELD_STEPS = STEPS - LATENT_SHARED_STEPS, PIECE_COLUMN = ROWS * 16;

struct Arguments : Launch {
    uint4* heads;
    const u8* cache;
    uint4* means;   // for each row of a run that is one of several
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
DEVICE uint4* place(const Arguments& a, const Run& run, int head_tile, int row) {
    return head_row(a.heads, row_number(run.token + row / TILE_HEADS, head_of(head_tile, row)));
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

// One thread's way through the same runs, ahead of their use. It finds what comes next before there is room for it.
struct Loader {
    int at = 0, end = 0, next_run = blockIdx.x / HEAD_TILES;
    bool alone;
    const void* from;
    int bytes = -1;  // zero after the last

    DEVICE void find(const Arguments& a) {
        if (at < end) {
            from = a.cache + (u64)a.step->page[at++] * LATENT_PAGE, bytes = LATENT_PAGE;
        } else if (next_run || bytes < 0) {
            const Run& run = a.step->run[next_run];
            int head_tile = blockIdx.x % HEAD_TILES;
            at = run.first_page, end = at + run.pages, next_run = run.next, alone = run.alone;
            from = place(a, run, head_tile, 0), bytes = run.tokens * min(TILE_HEADS, HEADS - head_of(head_tile, 0)) * HEAD_DIM * 2;
        } else {
            bytes = 0;
        }
    }

    DEVICE void load(Shared& shared, int slot) const {
        if (!bytes) return;
        shared.landed[slot].expect(bytes);
        copy_bulk(shared_address(stage(slot)), from, bytes, shared.landed[slot], alone ? read_once() : read_again());
    }
};

DEVICE void score(const Arguments& a, Shared& shared) {
    Ring ring;
    int head_tile = blockIdx.x % HEAD_TILES, quad = threadIdx.x % 4;
    // The row, and the half of a step, whose address this thread gives to move matrices.
    u32 line = threadIdx.x / 32 * 16 + threadIdx.x % 16, side = threadIdx.x / 16 % 2;
    each_run(a, [&](const Run& run, int pages) {
        // Rows that the tile lacks hold anything, which reaches no other row.
        u32 queries[HELD_STEPS][4], phase = (row_number(run.token, head_of(head_tile, 0)) + line) % 8;
        u32 first = shared_address(stage(ring.slot)) + line * HEAD_DIM * 2, own_rest = shared_address(stage(STAGES)) + side * PIECE_COLUMN + line * 16;
        shared.landed[ring.slot].wait(ring.lap);
        UNROLL for (int k = STEPS - 1; k >= 0; k--) {
            load_matrices(queries[k % HELD_STEPS], first + k / 4 * LINE + ((2 * k + side) % 8 ^ phase) * 16);
            if (k >= HELD_STEPS) store_matrices(own_rest + 2 * (k - HELD_STEPS) * PIECE_COLUMN, queries[k % HELD_STEPS]);
        }
        int keys = __shfl_sync(ALL_LANES, run.keys, 0);
        fence_before_barrier(), meet(1, 128);
        shared.weighed[ring.slot].arrive();
        ring.advance(STAGES);

        float reference[2] = {MINUS_INFINITY, MINUS_INFINITY}, total[2] = {};
        // If the next page is here, the last one's weights are held back until it has been scored. The
        // other warpgroups' products then run beside its softmax, and do not delay its scores.
        bool held_back = false;
        ROLLED for (; pages; pages--, keys -= PAGE_TOKENS) {
            float scores[PAGE_TOKENS / 2];
            u64 page = describe(shared_address(stage(ring.slot))), rest = describe_pieces(shared_address(stage(STAGES)), PIECE_COLUMN);
            shared.landed[ring.slot].wait(ring.lap);
            begin_products();
            UNROLL for (int k = 0; k < LATENT_SHARED_STEPS; k++) multiply<false>(scores, rest + (2 * k * PIECE_COLUMN >> 4), page + depth_step(HELD_STEPS + k), k);
            UNROLL for (int k = 0; k < HELD_STEPS; k++) multiply<COLUMNS_IN_LINES>(scores, queries[k], page + depth_step(k));
            commit_products();
            if (held_back) shared.weighed[(ring.slot + STAGES - 1) % STAGES].arrive();
            await_products(scores);
            // No warp may write weights while another reads the rotary channels.
            meet(1, 128);

            if (keys < PAGE_TOKENS) {
                int visible[2] = {keys + own_row(0) / TILE_HEADS - 2 * quad, keys + own_row(1) / TILE_HEADS - 2 * quad};
                UNROLL for (int i = 0; i < PAGE_TOKENS / 2; i++) scores[i] = i / 4 * 8 + i % 2 < visible[i / 2 % 2] ? scores[i] : MINUS_INFINITY;
            }
            UNROLL for (int h = 0; h < 2; h++) {
                float even = scores[2 * h], odd = scores[2 * h + 1];
                UNROLL for (int i = 2 * h + 4; i < PAGE_TOKENS / 2; i += 4) even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
                float best = max_over<4>(fmaxf(even, odd)) * EXPONENT, next = best > reference[h] + HEADROOM ? ceilf(best) : reference[h];
                u32 exponent = fmaxf(127 + (reference[h] - next), 0);
                reference[h] = next, total[h] *= __uint_as_float(exponent << 23);
                shared.exponent[ring.slot][own_row(h)] = exponent;
            }
            UNROLL for (int k = 0; k < PAGE_TOKENS / 16; k++) {
                u32 weights[4];
                UNROLL for (int i = 0; i < 4; i++) {
                    float low = power_of_two(fmaf(scores[8 * k + 2 * i], EXPONENT, -reference[i % 2]));
                    float high = power_of_two(fmaf(scores[8 * k + 2 * i + 1], EXPONENT, -reference[i % 2]));
                    total[i % 2] += low + high, weights[i] = pack_bf16(low, high);
                }
                store_matrices(shared_address(stage(ring.slot)) + TURNED_BLOCK + (swizzled(line, side) ^ 32 * k), weights);
            }
            if (pages == 1) UNROLL for (int h = 0; h < 2; h++) {
                float whole = sum_over<4>(total[h]);
                shared.normaliser[ring.slot][own_row(h)] = reciprocal(whole);
                if (run.result >= 0) a.masses[result_row(run.result, head_tile, own_row(h))] = reference[h] + __log2f(whole);
            }
            fence_before_barrier();
            Barrier& weighed = shared.weighed[ring.slot];
            ring.advance(STAGES);
            held_back = pages > 1 && __all_sync(ALL_LANES, shared.landed[ring.slot].passed(ring.lap));
            if (!held_back) weighed.arrive();
        }
    });
}

// The first thread of the first half loads too.
DEVICE void add_up(const Arguments& a, Shared& shared, int half) {
    Ring ring;
    Loader loader;
    bool loads = threadIdx.x == 128;
    // Runs `use` on the next stage once it is weighed, and fills it again.
    auto take = [&](auto use) {
        if (loads) loader.find(a);
        shared.weighed[ring.slot].wait(ring.lap);
        use();
        meet(2, 256);
        if (loads) loader.load(shared, ring.slot);
        ring.advance(STAGES);
    };
    if (loads) ROLLED for (int slot = 0; slot < STAGES; slot++) loader.find(a), loader.load(shared, slot);
    take([] {});
    each_run(a, [&](const Run& run, int pages) {
        float sum[SPANS][64] = {}, normaliser[2];
        ROLLED for (; pages; pages--) take([&] {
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
        });
        if (__shfl_sync(ALL_LANES, run.next, 0)) take([] {});
        UNROLL for (int h = 0; h < 2; h++) {
            uint4* row = place(a, run, blockIdx.x % HEAD_TILES, own_row(h));
            if (!exists(run, blockIdx.x % HEAD_TILES, own_row(h))) continue;
            if (run.result >= 0) row = a.means + result_row(run.result, blockIdx.x % HEAD_TILES, own_row(h)) * PIECES;
            uint4* first = row + half * (PIECES / 2) + threadIdx.x % 4;
            UNROLL for (int group = 0; group < 4 * SPANS; group++) first[4 * group] = channels(sum[group / 4], h, group % 4).times(normaliser[h]).to_bf16();
        }
    });
}

KERNEL __launch_bounds__(LATENT_THREADS, 1) attend_latent(ARGUMENTS a) {
    __shared__ Shared shared;
    a.admit_next();
    if (threadIdx.x < STAGES) shared.landed[threadIdx.x].init(1), shared.weighed[threadIdx.x].init(128), publish_barriers();
    bool idle = !a.step->run[blockIdx.x / HEAD_TILES].pages;
    __syncthreads();
    a.await_inputs();
    if (idle) return;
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
    a.admit_next();
    u32 index = blockIdx.x * blockDim.x + threadIdx.x, piece = index % PIECES;
    u32 row = index / PIECES % ROWS, block = index / PIECES / ROWS, head_tile = block % HEAD_TILES;
    const Run run = a.step->run[block / HEAD_TILES];
    a.await_inputs();
    if (!run.joins || !exists(run, head_tile, row)) return;
    float reference = MINUS_INFINITY, total = 0;
    Eight sum = {};
    _Pragma("unroll 8") for (int i = 0; i < run.joins; i++) {
        u64 from = result_row(run.result - i, head_tile, row);
        Eight mean = Eight::from_bf16(a.means[from * PIECES + piece]);
        float mass = a.masses[from], next = fmaxf(reference, mass);
        float kept = power_of_two(reference - next), share = power_of_two(mass - next);
        UNROLL for (int c = 0; c < 8; c++) sum.at[c] = fmaf(sum.at[c], kept, share * mean.at[c]);
        reference = next, total = fmaf(total, kept, share);
    }
    place(a, run, head_tile, row)[piece] = sum.times(reciprocal(total)).to_bf16();
}
