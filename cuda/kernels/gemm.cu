// Products of many rows with one matrix or, if ROUTED, with each row's experts. FP8 or bf16.
//
// Persistent blocks take tiles of 128 rows by WIDTH columns. Two warpgroups multiply, 64 rows each;
// a third fills a ring of stages, gathering the rows as it goes. FP8 sums are scaled and added in
// f32 after every block of 128 channels. SINK says what becomes of a tile.
//
// Large products are bound by L2. There a TEAM of two blocks fills its rings in step, and where
// their tiles have the same weights, each loads half of them for both.
#include "step.cuh"
#include "tiles.cuh"
#include "wgmma.cuh"

constexpr int MULTIPLIERS = 256, THREADS = GEMM_THREADS;

enum Sink { STORE_BF16, STORE_F32, GATE };

// The experts' first product picks its rows out of the tokens'. It leaves them in whole tiles.
constexpr bool GATHERS = ROUTED && SINK == GATE;

struct Arguments : Launch {
    Matrices weights;
    Operand input, output;
    Lists lists;
    u32* tiles_taken;
    int depth;    // blocks in a panel
    int columns;  // of the output
    int parts;    // the depth is split in so many, and a row's partial sums are stored as rows
    int by_reads;
    int band;     // tiles are numbered down so many row tiles before they go across
    int stage_rows;  // 64 will do if there are no more
    const u8* unasked;
    u64 unasked_bytes;
    const u8* spent;  // what earlier kernels wrote, and none will read
    u64 spent_bytes;
};

DEVICE Assignment assignment(const Arguments& a, const Work& work, int row) {
    if (!ROUTED || row >= work.rows) return {work.first_row + row, 1.0f};
    return a.lists.entries[work.expert * a.lists.capacity + work.first_row + row];
}

DEVICE u32 token_of(const Arguments& a, const Work& work, int row) { return (u32)assignment(a, work, row).index / TOP_K; }

// Each pointer keeps registers of its own. Copies that shared some would wait for one another.
template <class T, int N>
DEVICE void advance(T* (&pointers)[N], int step) {
    UNROLL for (int i = 0; i < N; i++) asm volatile("add.u64 %0, %0, %1;" : "+l"(pointers[i]) : "l"(step * sizeof(T)));
}

template <int WIDTH, int STAGES, int TEAM>
struct Pipeline {
    static constexpr int PANELS = WIDTH / 64;
    static constexpr int OUTPUT_WIDTH = SINK == GATE ? WIDTH / 2 : WIDTH;
    // A tile is multiplied in halves of up to 128 columns. Those of a GATE are the gate and the up.
    static constexpr int HALVES = div_ceil(WIDTH, 128), SUMS = WIDTH / HALVES / 2;

    Barrier full[STAGES], empty[STAGES];
    alignas(16) float input_scales[STAGES][TILE_ROWS];
    alignas(16) float weight_scales[STAGES][4];
    Tiles<ROUTED ? LOCAL_EXPERTS : 1, TEAM> tiles;
    static_assert(STAGES + 1 < decltype(tiles)::QUEUE);

    DEVICE u32 columns_in(int slot) const { return shared_address(dynamic_shared()) + slot * WIDTH * LINE; }
    DEVICE u32 rows_in(const Arguments& a, int slot) const { return columns_in(STAGES) + slot * a.stage_rows * LINE; }

    DEVICE u64 first_block(const Arguments& a, const Work& work, int panel) const {
        return (work.expert * a.weights.panels + work.column_tile * PANELS + panel) * a.depth;
    }

    // Calls `load` for each block of a tile when a stage is free for it.
    template <class Load>
    DEVICE void fill(Ring& ring, const Work& work, Load load) {
        ROLLED for (int block = work.first_block, end = work.end_block; block < end; block++, ring.advance(STAGES)) {
            empty[ring.slot].wait(ring.lap ^ 1);
            load(ring.slot, block);
        }
    }

    DEVICE void load_weights(const Arguments& a) {
        Ring next;
        tiles.deal(div_ceil(a.columns, OUTPUT_WIDTH), ROUTED ? 1 : a.parts, a.depth, a.band, a.tiles_taken, [&](const Work& work) {
            const u8* first = a.weights.blocks + first_block(a, work, 0) * BLOCK;
            u64 policy = work.rereads_weights ? read_again() : read_once();
            int rest = work.end_block - work.first_block - STAGES;
            if (PANELS == 1 && rest > 0 && one_lane()) prefetch(first + (u64)(work.first_block + STAGES) * BLOCK, rest * BLOCK);
            fill(next, work, [&](int slot, int block) {
                if (!one_lane()) return;
                full[slot].expect(PANELS * BLOCK);
                UNROLL for (int panel = 0; panel < PANELS; panel++) {
                    u32 to = columns_in(slot) + panel * BLOCK;
                    const u8* from = first + (u64)(panel * a.depth + block) * BLOCK;
                    if (TEAM == 1 || !work.loads_half) copy_bulk(to, from, BLOCK, full[slot], policy);
                    else if (panel % 2 == blockIdx.x % 2) copy_bulk_to_pair(to, from, BLOCK, full[slot], policy);
                }
            });
        });
    }

    // Rows that lie in a tile of the input come whole. Gathered ones bring their scales one by one.
    DEVICE void load_inputs(const Arguments& a) {
        Ring ring;
        int lane = threadIdx.x % 32;
        tiles.each([&](const Work& work) {
            const float* scales[TILE_ROWS / 32];
            if (GATHERS) UNROLL for (int i = 0; i < TILE_ROWS / 32; i++) scales[i] = a.input.scales + token_of(a, work, lane + 32 * i) * a.depth;
            const float* panel = a.weights.scales + first_block(a, work, lane);
            int rows = max(div_ceil(work.rows, 4), 1) * 4;
            fill(ring, work, [&](int slot, int block) {
                if constexpr (GATHERS) {
                    UNROLL for (int i = 0; i < TILE_ROWS / 32; i++)
                        if (lane + 32 * i < work.rows) copy_4(shared_address(&input_scales[slot][lane + 32 * i]), scales[i]);
                    advance(scales, 1);
                } else if (one_lane()) {
                    u64 line = Operand::line(work.row_tile * TILE_ROWS, block, a.depth);
                    full[slot].expect(rows * (LINE + (FP8 ? 4 : 0)));
                    copy_bulk(rows_in(a, slot), a.input.values + line * LINE, rows * LINE, full[slot], read_again());
                    if (FP8) copy_bulk(shared_address(input_scales[slot]), a.input.scales + line, rows * 4, full[slot], read_again());
                }
                if (FP8 && lane < PANELS) copy_4(shared_address(&weight_scales[slot][lane]), panel + block), full[slot].arrive_after_copies();
                else if (FP8 && GATHERS) full[slot].arrive_after_copies();
            });
        });
        await_copies();
    }

    // Two warps: eight threads a line.
    DEVICE void gather_rows(const Arguments& a) {
        Ring ring;
        int line = threadIdx.x % 64 / 8, piece = threadIdx.x % 8;
        tiles.each([&](const Work& work) {
            const u8* rows[TILE_ROWS / 8];
            UNROLL for (int i = 0; i < TILE_ROWS / 8; i++) rows[i] = &a.input.at<u8>(token_of(a, work, line + 8 * i), piece * 16, a.depth);
            int left = work.rows - line;
            fill(ring, work, [&](int slot, int) {
                u32 to = rows_in(a, slot) + swizzled(line, piece);
                UNROLL for (int i = 0; i < TILE_ROWS / 8; i++)
                    if (8 * i < left) copy_16(to + 8 * i * LINE, rows[i]);
                full[slot].arrive_after_copies();
                advance(rows, TILE_ROWS * LINE);
            });
        });
        await_copies();
    }

    DEVICE void release(int slot) {
        __syncwarp();
        if (TEAM == 1 && threadIdx.x % 32 == 0) empty[slot].arrive();
        if (TEAM == 2 && threadIdx.x % 32 < 2) arrive_in_block(threadIdx.x % 32, empty[slot]);
    }

    // Starts one half's products for the block in `slot`.
    DEVICE void start(const Arguments& a, float (&into)[SUMS], int slot, int half, int warpgroup) {
        u64 rows = describe(rows_in(a, slot) + warpgroup * BLOCK), columns = describe(columns_in(slot) + half * 2 * BLOCK);
        begin_products();
        UNROLL for (int k = 0; k < 4; k++) multiply<FP8>(into, rows + 2 * k, columns + 2 * k, !FP8 || k);
        commit_products();
    }

    // Scales what `start` made of FP8 and adds it, once no more than PENDING later starts are running.
    template <int PENDING>
    DEVICE void add_scaled(float (&sum)[SUMS], float (&part)[SUMS], int slot, int half) {
        float scale[SUMS / 16];
        UNROLL for (int i = 0; i < SUMS / 16; i++) scale[i] = input_scales[slot][product_row() + i % 2 * 8] * weight_scales[slot][2 * half + i / 2];
        await_products<PENDING>(part);
        if (half == HALVES - 1) release(slot);
        UNROLL for (int i = 0; i < SUMS; i++) sum[i] += part[i] * scale[i / 32 * 2 + i / 2 % 2];
    }

    DEVICE int next_full(Ring& ring) {
        int slot = ring.slot;
        full[slot].wait(ring.lap);
        if (GATHERS) fence_after_barrier();
        ring.advance(STAGES);
        return slot;
    }

    DEVICE void add_blocks(const Arguments& a, float (&sum)[HALVES][SUMS], Ring& ring, int blocks, int warpgroup) {
        float part[SUMS];
        // A narrow tile has the registers to multiply one block while it adds the one before.
        if constexpr (FP8 && HALVES == 1) {
            ROLLED for (; blocks >= 2; blocks -= 2) {
                float other[SUMS];
                int first = next_full(ring), second = next_full(ring);
                start(a, part, first, 0, warpgroup), start(a, other, second, 0, warpgroup);
                add_scaled<1>(sum[0], part, first, 0), add_scaled<0>(sum[0], other, second, 0);
            }
        }
        ROLLED for (; blocks; blocks--) {
            int slot = next_full(ring);
            UNROLL for (int half = 0; half < HALVES; half++) {
                start(a, FP8 ? part : sum[half], slot, half, warpgroup);
                if (FP8) add_scaled<0>(sum[half], part, slot, half);
            }
            if (!FP8) {
                UNROLL for (int half = 0; half < HALVES; half++) await_products(sum[half]);
                release(slot);
            }
        }
    }

    DEVICE void store(const Arguments& a, const Work& work, float (&sum)[HALVES][SUMS], const Assignment (&to)[2]) {
        if constexpr (SINK == GATE) UNROLL for (int i = 0; i < SUMS; i++) sum[0][i] = silu(sum[0][i]) * sum[1][i];
        int first = work.column_tile * OUTPUT_WIDTH;
        UNROLL for (int h = 0; h < 2; h++) {
            int row = product_row() + 8 * h;
            if constexpr (SINK == GATE) {
                store_operand<FP8>(sum[0], h, to[h].weight, a.output, work.row_tile * TILE_ROWS + row, first, a.columns, row < work.rows);
            } else {
                u64 at = ((u64)(ROUTED ? to[h].index : to[h].index * a.parts + work.part) * a.columns + first) / 8 + threadIdx.x % 4;
                int width = row < work.rows ? a.columns - first : 0;
                UNROLL for (int group = 0; group < WIDTH / 32; group++) {
                    Eight eight = channels(sum[group / 4], h, group % 4);
                    if (32 * group >= width) continue;
                    if (SINK == STORE_F32) ((Eight*)a.output.values)[at + 4 * group] = eight;
                    else ((uint4*)a.output.values)[at + 4 * group] = eight.to_bf16();
                }
            }
        }
    }

    DEVICE void multiply_tiles(const Arguments& a, int warpgroup) {
        Ring ring;
        tiles.each([&](const Work& work) {
            int blocks = work.end_block - work.first_block;
            if (warpgroup * 64 >= __shfl_sync(ALL_LANES, work.rows, 0)) {
                for (; blocks; blocks--) release(next_full(ring));
                return;
            }
            Assignment to[2] = {assignment(a, work, product_row()), assignment(a, work, product_row() + 8)};
            float sum[HALVES][SUMS] = {};
            add_blocks(a, sum, ring, blocks, warpgroup);
            store(a, work, sum, to);
        });
    }
};

// Memory is idle while the experts are being chosen, so L2 is asked for the first ones' weights.
// It is asked slowly, as a long queue would hold up the choosing.
template <class Chosen>
DEVICE void fetch_unasked(const Arguments& a, Chosen chosen) {
    constexpr int PAUSE_CYCLES = 150;
    for (u32 at = blockIdx.x * BLOCK; at < a.unasked_bytes && !chosen(); at += gridDim.x * BLOCK) {
        prefetch(a.unasked + at, BLOCK);
        for (u32 begun = clock(); (u32)clock() - begun < PAUSE_CYCLES && !chosen();) __nanosleep(20);
    }
}

template <int WIDTH, int STAGES, int TEAM = 1>
DEVICE void gemm(const Arguments& a) {
    __shared__ Pipeline<WIDTH, STAGES, TEAM> pipeline;
    int warp = warp_index();
    if (threadIdx.x < STAGES) {
        pipeline.full[threadIdx.x].init(GATHERS ? 1 + 64 + (FP8 ? 32 : 0) : 2 + (FP8 ? WIDTH / 64 : 0));
        pipeline.empty[threadIdx.x].init(TEAM * MULTIPLIERS / 32);
        publish_barriers();
    }
    // The experts' second product starts only when their lists are whole, and may read them at once.
    if (GATHERS) {
        __shared__ volatile bool chosen;
        if (threadIdx.x == 0) chosen = false;
        __syncthreads();
        if (warp == 2 && one_lane()) fetch_unasked(a, [] { return chosen; });
        __syncwarp();
        a.await_inputs();
        if (threadIdx.x == 0) chosen = true;
    }
    a.admit_next();
    if (warp == 1) pipeline.tiles.start(ROUTED ? a.lists.counts : a.by_reads ? &a.step->reads : &a.step->tokens);
    TEAM == 2 ? sync_cluster() : __syncthreads();

    if (warp < MULTIPLIERS / 32) {
        if (WIDTH > 64) take_registers<224>();
        if (!GATHERS) a.await_inputs();
        pipeline.multiply_tiles(a, warp / 4);
        if (TEAM == 2) sync_cluster();
    } else {
        if (WIDTH > 64) give_up_registers<56>();
        if (warp % 4 == 0) return pipeline.load_weights(a);
        a.await_inputs();
        if (warp % 4 == 3)
            for (u32 at = (blockIdx.x * 32 + threadIdx.x % 32) * LINE; at < a.spent_bytes; at += gridDim.x * 32 * LINE) discard_line(a.spent + at);
        if (warp % 4 == 1 && (FP8 || !GATHERS)) pipeline.load_inputs(a);
        if (warp % 4 >= 2 && GATHERS) pipeline.gather_rows(a);
        if (warp % 4 == 2 && SINK == STORE_F32 && one_lane()) fetch_unasked(a, [] { return false; });
    }
}

KERNEL __launch_bounds__(THREADS, 1) gemm_256(ARGUMENTS a) { gemm<256, STAGES_256>(a); }
KERNEL __cluster_dims__(2, 1, 1) __launch_bounds__(THREADS, 1) gemm_256_pairs(ARGUMENTS a) { gemm<256, STAGES_256, 2>(a); }
#if SINK != 2  // the tile of a GATE is one scale's worth of gate and of up
KERNEL __cluster_dims__(2, 1, 1) __launch_bounds__(THREADS, 1) gemm_128_pairs(ARGUMENTS a) { gemm<128, STAGES_128, 2>(a); }
KERNEL __launch_bounds__(THREADS, 1) gemm_128(ARGUMENTS a) { gemm<128, STAGES_128>(a); }
KERNEL __launch_bounds__(THREADS, 1) gemm_64(ARGUMENTS a) { gemm<64, STAGES_64>(a); }
#endif
