// The residual stream, and a block's output before it is summed: bf16 rows from a token's experts,
// from the parts of a product's depth, or from the ranks of a group.
#pragma once
#include "numbers.cuh"

constexpr int PIECES = HIDDEN / 8;

// f32 in a step of few tokens, whose products add to it. In any other, f16 with a scale for each row.
struct Stream {
    uint4* rows;
    float* scales;  // null for f32

    // A whole block stores a row, once all of it has been loaded. `squares` is its sum of squares.
    DEVICE void store(u64 token, int piece, const Eight& x, float squares) const {
        if (!scales) {
            ((Eight*)rows)[token * PIECES + piece] = x;
            return;
        }
        // A power of two, under which no channel passes 2^15.
        float scale = __uint_as_float(__float_as_uint(sqrtf(squares + 1e-30f)) & 0x7f800000) * 0x1p-14f;
        rows[token * PIECES + piece] = x.times(1 / scale).to_f16();
        if (piece == 0) scales[token] = scale;
    }
};

// The sum over a block of PLAIN_THREADS, which all must call it.
DEVICE float sum_over_block(float x) {
    __shared__ float warps[PLAIN_THREADS / 32];
    x = sum_over<32>(x);
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = x;
    __syncthreads();
    x = 0;
    UNROLL for (float part : warps) x += part;
    return x;
}

struct Parts {
    const uint4* rows;
    const u32* present;  // for each token, a bit for each part that it has; null for all
    int count;
    int token_stride, part_stride;  // in rows

    DEVICE u32 of(u64 token) const { return present ? present[token] : (1ull << count) - 1; }

    // Eight channels of the sum, which is made in the parts' order.
    DEVICE Eight sum(u64 token, u32 parts, int piece) const {
        constexpr int IN_FLIGHT = 8;
        const uint4* next = rows + token * token_stride * PIECES + piece;
        u64 stride = (u64)part_stride * PIECES;
        Eight total = {};
        for (; parts; parts >>= IN_FLIGHT, next += IN_FLIGHT * stride) {
            uint4 packed[IN_FLIGHT];
            UNROLL for (int p = 0; p < IN_FLIGHT; p++)
                if (parts >> p & 1) packed[p] = __ldcs(next + p * stride);
            UNROLL for (int p = 0; p < IN_FLIGHT; p++) {
                if (!(parts >> p & 1)) continue;
                Eight part = Eight::from_bf16(packed[p]);
                UNROLL for (int i = 0; i < 8; i++) total.at[i] += part.at[i];
            }
        }
        return total;
    }

    // Once a whole block has summed a token's rows, L2 need not write them back. They must be neighbours.
    DEVICE void discard(u64 token) const {
        for (int line = threadIdx.x; line < count * PIECES / 8; line += blockDim.x) discard_line(rows + token * token_stride * PIECES + line * 8);
    }
};
