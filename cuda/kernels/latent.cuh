// How a latent model's heads lie in memory, and how they turn.
//
// A page of one layer is the blocks of its tokens' compressed channels and then one block of their
// rotary channels. A token's query head is a row of the same channels, swizzled by the row's number.
// Attention leaves its result in the row's place, interleaved and not swizzled.
#pragma once
#include "rotary.cuh"

constexpr int TURNED = 64, COMPRESSED = HEAD_DIM - TURNED;
constexpr int TURNED_BLOCK = COMPRESSED / 64 * BLOCK, LATENT_PAGE = TURNED_BLOCK + BLOCK;
// A head's query before it is compressed is so many channels and then the rotary ones. So many is its value too.
constexpr int PLAIN = 128, EXPANDED_WIDTH = HEADS * (PLAIN + TURNED);

DEVICE u32 row_number(u32 token, u32 head) { return token * HEADS + head; }
DEVICE uint4* head_row(uint4* heads, u32 row) { return heads + (u64)row * (HEAD_DIM / 8); }

// Turns a piece of the rotary channels, which are pairs of neighbours.
DEVICE uint4 turn_piece(uint4 packed, int piece, int position, const float* frequencies) {
    Eight x = Eight::from_bf16(packed).times(ROTARY_GAIN), turned;
    UNROLL for (int i = 0; i < 8; i += 2) {
        float2 by = turn(position, frequencies[4 * piece + i / 2]);
        turned.at[i] = x.at[i] * by.x - x.at[i + 1] * by.y, turned.at[i + 1] = x.at[i + 1] * by.x + x.at[i] * by.y;
    }
    return turned.to_bf16();
}
