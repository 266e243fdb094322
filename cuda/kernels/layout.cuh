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

constexpr int PAGE_TOKENS = BLOCK_LINES, HEAD_BLOCKS = HEAD_DIM / 64, PAGE_HEAD_BYTES = 2 * HEAD_BLOCKS * BLOCK;
constexpr int GROUP = HEADS / KV_HEADS, QUERY_WIDTH = HEADS * HEAD_DIM;
constexpr int QKV_WIDTH = QUERY_WIDTH + 2 * KV_HEADS * HEAD_DIM;

DEVICE u64 page_offset(int page, int kv_head) { return ((u64)page * KV_HEADS + kv_head) * PAGE_HEAD_BYTES; }

// Where a piece of a token's key lies in its page. Its value is `VALUES` bytes further.
DEVICE int key_offset(int token, int piece) { return piece / 8 * BLOCK + swizzled(token, piece); }
constexpr int VALUES = HEAD_BLOCKS * BLOCK;

// Activations as a product takes them: bf16, or FP8 with a scale for each line. Rows come in tiles
// of 128, and a tile holds its rows' first lines, swizzled, then their second lines, and so on.
constexpr int OPERAND_ROWS = 128;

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
};

// One or more matrices of a shape, with a scale for each block if they are FP8.
struct Matrices {
    const u8* blocks;
    const float* scales;
    u64 panels;  // in each matrix
};
