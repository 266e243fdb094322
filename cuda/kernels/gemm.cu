// Products of many rows with one matrix or, if ROUTED, with each row's experts. FP8 or bf16.
//
// Persistent blocks take tiles of 128 rows by WIDTH columns. Two warpgroups multiply, 64 rows each;
// a third fills a ring of stages, gathering the rows as it goes. FP8 sums are scaled and added in
// f32 after every block of 128 channels. SINK says what becomes of a tile.
#include "experts.cuh"
#include "layout.cuh"
#include "step.cuh"
#include "wgmma.cuh"

constexpr int TILE_ROWS = 128, MULTIPLIERS = 256, THREADS = 384;

// Row tiles that run side by side, so that they read each weight from memory once.
constexpr int BAND = 16;

#ifndef NOROWS
#define NOROWS 0
#endif
#ifndef NOSCALES
#define NOSCALES 0
#endif
#ifndef NOSTORE
#define NOSTORE 0
#endif
enum Sink { STORE_BF16, STORE_F32, GATE };

struct Arguments : Launch {
    Matrices weights;
    Operand input, output;
    Lists lists;
    int depth;    // blocks in a panel
    int columns;  // of the output
    int parts;    // the depth is split in so many, and a row's partial sums are stored as rows
    int by_reads;
};

struct Work {
    int expert, first_row, rows, column_tile, part, first_block, end_block;
    bool shares_weights;
};

// Numbers the tiles. Routed rows come expert by expert.
struct Schedule {
    int rows[ROUTED ? EXPERTS : 1];
    int first_tile[ROUTED ? EXPERTS + 1 : 2];

    // One warp calls it.
    DEVICE void count(const Arguments& a) {
        constexpr int GROUPS = ROUTED ? EXPERTS : 1, EACH = div_ceil(GROUPS, 32);
        int lane = threadIdx.x % 32, mine[EACH], tiles = 0;
        UNROLL for (int i = 0; i < EACH; i++) {
            int group = lane * EACH + i;
            const int* count = ROUTED ? a.lists.counts + group * COUNTER_STRIDE : a.by_reads ? &a.step->reads : &a.step->tokens;
            mine[i] = group < GROUPS ? __ldcg(count) : 0;
        }
        UNROLL for (int i = 0; i < EACH; i++) tiles += div_ceil(mine[i], TILE_ROWS);
        int through = tiles;
        UNROLL for (int gap = 1; gap < 32; gap *= 2) {
            int before = __shfl_up_sync(ALL_LANES, through, gap);
            if (lane >= gap) through += before;
        }
        if (lane == 31) first_tile[GROUPS] = through;
        through -= tiles;
        UNROLL for (int i = 0; i < EACH; i++) {
            int group = lane * EACH + i;
            if (group < GROUPS) rows[group] = mine[i], first_tile[group] = through;
            through += div_ceil(mine[i], TILE_ROWS);
        }
    }

    // Calls `take` with each tile of this block. The whole warp must call it.
    template <int OUTPUT_WIDTH, class Take>
    DEVICE void each(const Arguments& a, Take take) const {
        u32 row_tiles = first_tile[ROUTED ? EXPERTS : 1], parts = ROUTED ? 1 : a.parts;
        u32 across = div_ceil(a.columns, OUTPUT_WIDTH) * parts;
        for (u32 index = blockIdx.x; index < row_tiles * across; index += gridDim.x) {
            u32 band = index / (BAND * across) * BAND, within = index - band * across;
            u32 height = min(BAND, row_tiles - band), column = within / height;
            int tile = band + within % height, expert = 0, part = column % parts;
            if (ROUTED) {
                for (int e = threadIdx.x % 32; e < EXPERTS; e += 32) expert += first_tile[e + 1] <= tile;
                expert = __reduce_add_sync(ALL_LANES, expert);
            }
            int first_row = (tile - first_tile[expert]) * TILE_ROWS;
            take(Work{expert, first_row, min(TILE_ROWS, rows[expert] - first_row), int(column / parts), part,
                      int(a.depth * part / parts), int(a.depth * (part + 1) / parts), rows[expert] > TILE_ROWS});
        }
    }
};

DEVICE Assignment assignment(const Arguments& a, const Work& work, int row) {
    if (!ROUTED || row >= work.rows) return {work.first_row + row, 1.0f};
    return a.lists.entries[work.expert * a.lists.capacity + work.first_row + row];
}

// Where a tile's row starts in the input, in blocks. Experts gate a token's row, and then project
// the row that they made for it.
DEVICE u32 input_block(const Arguments& a, const Work& work, int row) {
    return (u32)assignment(a, work, row).index / (ROUTED && SINK == GATE ? TOP_K : 1) * a.depth + work.first_block;
}

// Each pointer keeps registers of its own. Copies that shared some would wait for one another.
template <class T, int N>
DEVICE void advance(T* (&pointers)[N], int step) {
    UNROLL for (int i = 0; i < N; i++) asm volatile("add.u64 %0, %0, %1;" : "+l"(pointers[i]) : "l"(step * sizeof(T)));
}

template <int WIDTH, int STAGES>
struct Pipeline {
    static constexpr int PANELS = WIDTH / 64, STAGE = (TILE_ROWS + WIDTH) * LINE;
    static constexpr int OUTPUT_WIDTH = SINK == GATE ? WIDTH / 2 : WIDTH;
    // A tile is multiplied in halves of up to 128 columns. Those of a GATE are the gate and the up.
    static constexpr int HALVES = div_ceil(WIDTH, 128), SUMS = WIDTH / HALVES / 2;

    Barrier full[STAGES], empty[STAGES];
    float input_scales[STAGES][TILE_ROWS];
    alignas(16) float weight_scales[STAGES][4];
    Schedule schedule;

    DEVICE u32 stage(int slot) const { return shared_address(dynamic_shared()) + slot * STAGE; }

    DEVICE u64 first_block(const Arguments& a, const Work& work, int panel) const {
        return (work.expert * a.weights.panels + work.column_tile * PANELS + panel) * a.depth;
    }

    // Calls `load` for each block of a tile when a stage is free for it.
    template <class Load>
    DEVICE void fill(Ring& ring, const Work& work, Load load) {
        ROLLED for (int block = work.first_block; block < work.end_block; block++, ring.advance(STAGES)) {
            empty[ring.slot].wait(ring.lap ^ 1);
            load(ring.slot, block);
        }
    }

    DEVICE void load_weights(const Arguments& a) {
        Ring ring;
        schedule.each<OUTPUT_WIDTH>(a, [&](const Work& work) {
            if (!one_lane()) return;
            const u8* first = a.weights.blocks + first_block(a, work, 0) * BLOCK;
            u64 policy = work.shares_weights ? read_again() : read_once();
            int ahead = work.end_block - work.first_block - STAGES;
            if (PANELS == 1 && ahead > 0 && !work.shares_weights)
                prefetch(first + (u64)(work.first_block + STAGES) * BLOCK, ahead * BLOCK);
            fill(ring, work, [&](int slot, int block) {
                full[slot].expect(PANELS * BLOCK);
                UNROLL for (int panel = 0; panel < PANELS; panel++)
                    copy_bulk(stage(slot) + TILE_ROWS * LINE + panel * BLOCK,
                              first + (u64)(panel * a.depth + block) * BLOCK, BLOCK, full[slot], policy);
            });
        });
    }

    DEVICE void load_scales(const Arguments& a) {
        Ring ring;
        int lane = threadIdx.x % 32;
        schedule.each<OUTPUT_WIDTH>(a, [&](const Work& work) {
            const float* rows[TILE_ROWS / 32];
            UNROLL for (int i = 0; i < TILE_ROWS / 32; i++) rows[i] = a.input.scales + input_block(a, work, lane + 32 * i);
            const float* panel = a.weights.scales + first_block(a, work, lane) + work.first_block;
            fill(ring, work, [&](int slot, int) {
                UNROLL for (int i = 0; i < TILE_ROWS / 32; i++)
                    if (!(NOSCALES && !ROUTED) && lane + 32 * i < work.rows) copy_4(shared_address(&input_scales[slot][lane + 32 * i]), rows[i]);
                if (lane < PANELS) copy_4(shared_address(&weight_scales[slot][lane]), panel);
                full[slot].arrive_after_copies();
                advance(rows, 1), panel++;
            });
        });
        await_copies();
    }

    // Two warps: eight threads a line.
    DEVICE void load_rows(const Arguments& a) {
        Ring ring;
        int line = threadIdx.x % 64 / 8, piece = threadIdx.x % 8;
        schedule.each<OUTPUT_WIDTH>(a, [&](const Work& work) {
            const u8* rows[TILE_ROWS / 8];
            UNROLL for (int i = 0; i < TILE_ROWS / 8; i++)
                rows[i] = a.input.values + (u64)input_block(a, work, line + 8 * i) * LINE + piece * 16;
            int left = work.rows - line;
            fill(ring, work, [&](int slot, int) {
                u32 to = stage(slot) + swizzled(line, piece);
                UNROLL for (int i = 0; i < TILE_ROWS / 8; i++)
                    if (!(NOROWS && FP8 && !ROUTED) && 8 * i < left) copy_16(to + 8 * i * LINE, rows[i]);
                full[slot].arrive_after_copies();
                advance(rows, LINE);
            });
        });
        await_copies();
    }

    DEVICE void release(int slot) {
        __syncwarp();
        if (threadIdx.x % 32 == 0) empty[slot].arrive();
    }

    DEVICE void add_block(float (&sum)[HALVES][SUMS], int slot, int warpgroup) {
        u64 rows = describe(stage(slot) + warpgroup * BLOCK), columns = describe(stage(slot) + TILE_ROWS * LINE);
        auto products = [&](float(&into)[SUMS], int half, bool add) {
            begin_products();
            UNROLL for (int k = 0; k < 4; k++)
                multiply<FP8>(into, rows + 2 * k, columns + half * (2 * BLOCK >> 4) + 2 * k, add || k);
            commit_products();
        };
        if constexpr (FP8) {
            float row_scale[2] = {input_scales[slot][product_row()], input_scales[slot][product_row() + 8]};
            float panel_scale[PANELS], part[SUMS];
            UNROLL for (int panel = 0; panel < PANELS; panel++) panel_scale[panel] = weight_scales[slot][panel];
            UNROLL for (int half = 0; half < HALVES; half++) {
                products(part, half, false);
                await_products<0>(part);
                if (half == HALVES - 1) release(slot);
                UNROLL for (int i = 0; i < SUMS; i++)
                    sum[half][i] += part[i] * (row_scale[i / 2 % 2] * panel_scale[2 * half + i / 32]);
            }
        } else {
            UNROLL for (int half = 0; half < HALVES; half++) products(sum[half], half, true);
            UNROLL for (int half = 0; half < HALVES; half++) await_products<0>(sum[half]);
            release(slot);
        }
    }

    DEVICE void store(const Arguments& a, const Work& work, float (&sum)[HALVES][SUMS], const Assignment (&to)[2]) {
        if constexpr (SINK == GATE) UNROLL for (int i = 0; i < SUMS; i++) sum[0][i] = silu(sum[0][i]) * sum[1][i];
        UNROLL for (int h = 0; h < 2; h++) {
            bool real = product_row() + 8 * h < work.rows;
            u64 row = ROUTED ? to[h].index : to[h].index * a.parts + work.part;
            UNROLL for (int half = 0; half < (SINK == GATE ? 1 : HALVES); half++) {
                int column = work.column_tile * OUTPUT_WIDTH + half * 128, width = real ? a.columns - column : 0;
                u64 at = row * a.columns + column;
                if constexpr (SINK == GATE && FP8) {
                    store_fp8(sum[0], h, to[h].weight, a.output.values + at, a.output.scales + at / 128, real);
                } else if constexpr (SINK == STORE_F32) {
                    Eight* out = (Eight*)((float*)a.output.values + at) + threadIdx.x % 4;
                    UNROLL for (int group = 0; group < SUMS / 16; group++)
                        if (32 * group < width) out[4 * group] = channels(sum[half], h, group);
                } else {
                    store_bf16(sum[half], h, SINK == GATE ? to[h].weight : 1.0f, (bf16*)a.output.values + at, width);
                }
            }
        }
    }

    DEVICE void multiply_tiles(const Arguments& a, int warpgroup) {
        Ring ring;
        schedule.each<OUTPUT_WIDTH>(a, [&](const Work& work) {
            int blocks = work.end_block - work.first_block;
            if (warpgroup * 64 >= __shfl_sync(ALL_LANES, work.rows, 0)) {
                for (; blocks; blocks--, ring.advance(STAGES)) full[ring.slot].wait(ring.lap), release(ring.slot);
                return;
            }
            Assignment to[2] = {assignment(a, work, product_row()), assignment(a, work, product_row() + 8)};
            float sum[HALVES][SUMS] = {};
            ROLLED for (; blocks; blocks--, ring.advance(STAGES)) {
                full[ring.slot].wait(ring.lap);
                add_block(sum, ring.slot, warpgroup);
            }
            if (!NOSTORE || a.parts == 77) store(a, work, sum, to);
        });
    }
};

template <int WIDTH, int STAGES>
DEVICE void gemm(const Arguments& a) {
    __shared__ Pipeline<WIDTH, STAGES> pipeline;
    int warp = warp_index();
    if (threadIdx.x < STAGES) {
        pipeline.full[threadIdx.x].init(1 + 64 + (FP8 ? 32 : 0));
        pipeline.empty[threadIdx.x].init(MULTIPLIERS / 32);
        publish_barriers();
    }
    // The experts' second product starts only when their lists are whole, and may read them at once.
    if (ROUTED && SINK == GATE) a.await_inputs();
    a.admit_next();
    if (warp == 1) pipeline.schedule.count(a);
    __syncthreads();

    if (warp < MULTIPLIERS / 32) {
        if (WIDTH == 256) take_registers<224>();
        if (!(ROUTED && SINK == GATE)) a.await_inputs();
        pipeline.multiply_tiles(a, warp / 4);
    } else {
        if (WIDTH == 256) give_up_registers<56>();
        if (warp % 4 == 0) return pipeline.load_weights(a);
        a.await_inputs();
        if (warp % 4 >= 2) pipeline.load_rows(a);
        else if (FP8) pipeline.load_scales(a);
    }
}

KERNEL __launch_bounds__(THREADS, 1) gemm_256(ARGUMENTS a) { gemm<256, 4>(a); }
#if !ROUTED && SINK != 2
KERNEL __launch_bounds__(THREADS, 1) gemm_128(ARGUMENTS a) { gemm<128, 6>(a); }
KERNEL __launch_bounds__(THREADS, 1) gemm_64(ARGUMENTS a) { gemm<64, 5>(a); }
#endif
