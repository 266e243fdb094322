// Deals the tiles of a product to persistent blocks.
//
// A block takes the next tile when it has room to load it. So uneven tiles even out, and those that
// share weights, which are numbered together, run at the same time and read them from memory once.
// A TEAM of two blocks takes two tiles at a time. They must have as many blocks of depth.
#pragma once
#include "cluster.cuh"
#include "experts.cuh"
#include "layout.cuh"

constexpr int TILE_ROWS = OPERAND_ROWS;

// One tile. If `end_block` is zero, there are no more. With no rows, it only keeps a pair in step.
struct alignas(16) Work {
    int row_tile, expert, first_row, rows;
    int column_tile, part, first_block, end_block;
    bool rereads_weights;  // some other tile has the same ones, and may run much later
    bool loads_half;       // as the pair's other tile has the same ones
};

// Rows come in GROUPS, one for each expert, and each starts a tile.
template <int GROUPS, int TEAM>
struct Tiles {
    // More than a block can have between loading and multiplying.
    static constexpr int QUEUE = 16;

    int rows[GROUPS], first_tile[GROUPS + 1];
    Work queue[QUEUE];
    Barrier dealt[QUEUE];
    // The first block of a pair tells the second what it drew.
    u32 drawn[QUEUE];
    Barrier told[QUEUE];

    // One warp calls it, before the block's threads meet.
    DEVICE void start(const int* counts) {
        constexpr int EACH = div_ceil(GROUPS, 32);
        int lane = threadIdx.x % 32, mine[EACH], tiles = 0;
        UNROLL for (int i = 0; i < EACH; i++) mine[i] = lane * EACH + i < GROUPS ? __ldcg(counts + (lane * EACH + i) * COUNTER_STRIDE) : 0;
        if (lane < QUEUE) dealt[lane].init(1), told[lane].init(1), publish_barriers();
        UNROLL for (int i = 0; i < EACH; i++) tiles += div_ceil(mine[i], TILE_ROWS);
        int through = tiles;
        UNROLL for (int gap = 1; gap < 32; gap *= 2) {
            int before = __shfl_up_sync(ALL_LANES, through, gap);
            if (lane >= gap) through += before;
        }
        if (lane == 31) first_tile[GROUPS] = through;
        through -= tiles;
        UNROLL for (int i = 0; i < EACH; i++) {
            if (int group = lane * EACH + i; group < GROUPS) rows[group] = mine[i], first_tile[group] = through;
            through += div_ceil(mine[i], TILE_ROWS);
        }
    }

    // One warp calls it, and `take` is called with each of the block's tiles. `taken` counts for
    // the whole launch: it starts at zero, and the last draw leaves it so.
    template <class Take>
    DEVICE void deal(u32 column_tiles, u32 parts, u32 depth, u32 band_rows, u32* taken, Take take) {
        u32 row_tiles = first_tile[GROUPS], across = column_tiles * parts, count = row_tiles * across;
        auto locate = [&](u32 index) -> Work {
            u32 band = index / (band_rows * across) * band_rows, within = index - band * across;
            u32 height = min(band_rows, row_tiles - band), column = within / height;
            int tile = band + within % height, group = 0, part = column % parts;
            if (GROUPS > 1) {
                for (int next = threadIdx.x % 32; next < GROUPS; next += 32) group += first_tile[next + 1] <= tile;
                group = __reduce_add_sync(ALL_LANES, group);
            }
            int first_row = (tile - first_tile[group]) * TILE_ROWS;
            return {tile, group, first_row, min(TILE_ROWS, rows[group] - first_row), int(column / parts), part,
                    int(depth * part / parts), int(depth * (part + 1) / parts), rows[group] > (GROUPS > 1 ? 1 : band_rows) * TILE_ROWS};
        };
        u32 draws = div_ceil(count, TEAM), teams = gridDim.x / TEAM, member = blockIdx.x % TEAM;
        bool leads = threadIdx.x % 32 == 0;
        Ring ring;
        for (u32 draw = blockIdx.x / TEAM;; ring.advance(QUEUE)) {
            Work work{};
            if (draw < draws) {
                work = locate(min(draw * TEAM + member, count - 1));
                if (draw * TEAM + member == count) work.rows = 0;
                if (TEAM == 2) {
                    Work other = locate(min(draw * TEAM + 1 - member, count - 1));
                    work.loads_half = other.expert == work.expert && other.column_tile == work.column_tile && other.part == work.part;
                }
            }
            if (leads) queue[ring.slot] = work, dealt[ring.slot].arrive();
            if (!work.end_block) return;
            take(work);
            __syncwarp();
            draw = draws;
            if (draws <= teams) continue;
            if (leads && member == 0) {
                draw = teams + atomicInc(taken, draws - 1);
                if (TEAM == 2) send_to_block(1, drawn[ring.slot], draw, told[ring.slot]);
            } else if (leads) {
                told[ring.slot].expect(4), told[ring.slot].wait(ring.lap);
                draw = drawn[ring.slot];
            }
            draw = __shfl_sync(ALL_LANES, draw, 0);
        }
    }

    // The other warps' way to the same tiles.
    template <class Take>
    DEVICE void each(Take take) {
        for (Ring ring;; ring.advance(QUEUE)) {
            dealt[ring.slot].wait(ring.lap);
            const Work& work = queue[ring.slot];
            if (!work.end_block) return;
            take(work);
        }
    }
};
