// How weights and the KV cache lie in memory: as the tensor cores read them, so that one bulk copy
// fills a stage. src/tiling.rs writes the weights.
//
// A block is 64 lines of 128 bytes, each line's 16-byte pieces swizzled. A matrix is panels of 64
// rows, each a run of blocks. A page holds, for one layer and KV head, the blocks of its 64 keys
// and then those of its values.
#pragma once
#include "numbers.cuh"

constexpr int LINE = 128, BLOCK_LINES = 64, BLOCK = LINE * BLOCK_LINES;

DEVICE int swizzled(int line, int piece) { return line * LINE + ((piece ^ line) & 7) * 16; }

// Weight rows and value channels are stored in this order, which is its own inverse. It gives each
// thread of a product eight neighbouring channels of the result.
DEVICE int interleaved(int channel) { return (channel & ~30) | (channel & 6) << 2 | (channel & 24) >> 2; }

static_assert(PAGE_TOKENS == BLOCK_LINES);
constexpr int HEAD_BLOCKS = HEAD_DIM / 64, PAGE_HEAD_BYTES = 2 * HEAD_BLOCKS * BLOCK;
constexpr int GROUP = HEADS / KV_HEADS, QUERY_WIDTH = HEADS * HEAD_DIM;
// Whether whoever holds a head can quantise it.
constexpr bool HEAD_IS_SPAN = HEAD_DIM % 128 == 0;
constexpr int QKV_WIDTH = (GATED ? 2 : 1) * QUERY_WIDTH + 2 * KV_HEADS * HEAD_DIM;

DEVICE u64 page_offset(int page, int kv_head) { return ((u64)page * KV_HEADS + kv_head) * PAGE_HEAD_BYTES; }

// Where a piece of a token's key lies in its page. Its value is `VALUES` bytes further.
DEVICE int key_offset(int token, int piece) { return piece / 8 * BLOCK + swizzled(token, piece); }
constexpr int VALUES = HEAD_BLOCKS * BLOCK;

// An FP8 cache holds the same elements in the same order, unscaled, so every offset is halved.
constexpr int SHRINK = FP8_CACHE ? 2 : 1;

DEVICE void store_cached(u8* cache, u64 offset, uint4 piece) {
    if (FP8_CACHE) *(uint2*)(cache + offset / 2) = Eight::from_bf16(piece).to_fp8();
    else *(uint4*)(cache + offset) = piece;
}

// Activations as a product takes them: bf16, or FP8 with a scale for each line. Rows come in tiles
// of OPERAND_ROWS, and a tile holds its rows' first lines, swizzled, then their second lines, and so on.
struct Operand {
    u8* values;
    float* scales;  // null for bf16

    // `depth` is the number of lines in a row.
    DEVICE static u32 line(u32 row, u32 block, u32 depth) {
        return (row / OPERAND_ROWS * depth + block) * OPERAND_ROWS + row % OPERAND_ROWS;
    }
    template <class T>
    DEVICE T& at(u32 row, u32 byte, u32 depth) const {
        return *(T*)(values + (u64)line(row, byte / LINE, depth) * LINE + (byte % LINE ^ row % 8 * 16));
    }

    // Stores the channels from 8 `piece` of a row. Whole warps call it, with consecutive pieces.
    DEVICE void store(u32 row, u32 piece, u32 width, const Eight& x) const {
        if (!scales) {
            at<uint4>(row, piece * 16, width / 64) = x.to_bf16();
            return;
        }
        float scale = fp8_scale(max_over<16>(x.largest()));
        at<uint2>(row, piece * 8, width / 128) = x.times(reciprocal(scale)).to_fp8();
        if (piece % 16 == 0) scales[line(row, piece / 16, width / 128)] = scale;
    }
};

// One or more matrices of a shape, with a scale for each block if they are FP8.
struct Matrices {
    const u8* blocks;
    const float* scales;
    u64 panels;  // in each matrix
};
