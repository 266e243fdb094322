// A block's output before it is summed: bf16 rows from a token's experts, from the parts of a
// product's depth, or from the ranks of a group.
#pragma once
#include "numbers.cuh"

constexpr int PIECES = HIDDEN / 8;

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
};
