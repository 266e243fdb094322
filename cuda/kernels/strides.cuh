// What solve.cu leaves for scan.cu. A chunk of several tokens is taken in strides of up to 64, each
// filled up with tokens that change nothing. Its snapshot ends a stride.
//
// With g the decay since the stride began, K, Q and V a row for each token, and H the state before,
//   changes U = solve (V - g K H^T),  outputs = g Q H^T + mix U,  next H = g_last H + U^T carry K.
#pragma once
#include "delta.cuh"
#include "wgmma.cuh"

constexpr int STRIDE = STRIDE_TOKENS;
static_assert(STRIDE == BLOCK_LINES);

// Blocks of bf16 with a line for each token.
struct KeyTiles {
    u8 halves[2][2][BLOCK];  // of the channels; in each the keys, then the queries
};
struct ValueTiles {
    u8 values[2][BLOCK], solve[BLOCK], mix[BLOCK];
};
struct alignas(16) Decays {
    float so_far[STRIDE], carry[STRIDE];
};

// One key head of one stride.
struct Solved {
    KeyTiles keys;
    struct alignas(LINE) Head {
        ValueTiles tiles;
        Decays decays;
        u32 ready;  // one from when it is written until the scan takes it
    } heads[RATIO];
};
static_assert(sizeof(KeyTiles) == SOLVED_KEY_BYTES && sizeof(Solved::Head) == SOLVED_VALUE_BYTES);

// A launch takes some of the step's chunks, and counts strides from the first one's.
struct Batch : Layer {
    Solved* solved;
    int first_chunk, chunks;

    DEVICE const Chunk& chunk(int index) const { return step->chunk[first_chunk + index]; }
};

DEVICE int strides_to_snapshot(const Chunk& chunk) { return div_ceil(chunk.snapshot_tokens, STRIDE); }
DEVICE int strides(const Chunk& chunk) { return strides_to_snapshot(chunk) + div_ceil(chunk.tokens - chunk.snapshot_tokens, STRIDE); }

// The tokens of a stride, counted from its chunk's first.
struct Span {
    int start, tokens;

    DEVICE Span(const Chunk& chunk, int stride) {
        int later = stride - strides_to_snapshot(chunk);
        start = later < 0 ? stride * STRIDE : chunk.snapshot_tokens + later * STRIDE;
        tokens = min(STRIDE, (later < 0 ? chunk.snapshot_tokens : chunk.tokens) - start);
    }
};

DEVICE void prefetch_line(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

// Sums 8k to 8k + 7 of a 64 by 64 product, packed, are step k of the `a` of another.
using Packed = u32[4][4];

// Where step k of a product over a head's channels begins in KeyTiles, for a descriptor.
DEVICE int key_step(int k) { return (k / 4 * 2 * BLOCK + k % 4 * 32) >> 4; }

// Of a vector with an entry for each column of a product, those of the thread's sums 4j to 4j + 3.
DEVICE float2 columns(const float* vector, int j) { return ((const float2*)vector)[4 * j + threadIdx.x % 4]; }
