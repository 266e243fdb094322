// Norms and rotates heads, and finds the pieces of a value that a page stores.
#pragma once
#include "layout.cuh"

constexpr int HEAD_LANES = HEAD_DIM / 8;
// So many pieces of a head turn together with as many after them. The rest do not turn.
constexpr int PAIRED_LANES = ROTARY_PAIRS / 8;

struct Rotary {
    const float* frequencies;
    const float *query_norm, *key_norm;  // both null if heads are not normed
};

// The cosine and sine by which a pair of channels turns.
DEVICE float2 turn(int position, float frequency) {
    // The fast sine is accurate only near zero, so whole turns go first, with 2 pi in two parts.
    float angle = __fmul_rn(position, frequency), turns = rintf(angle * 0.15915494f);
    angle = fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle));
    return {__cosf(angle), __sinf(angle)};
}

DEVICE float inverse_rms(float squares) { return rsqrtf(squares * (1.0f / HEAD_DIM) + NORM_EPS); }

// The rotation at one position for threads that hold eight channels each. It reads only weights.
struct Rotation {
    Eight cosine, sine, query_norm, key_norm;
    bool normed;

    DEVICE Rotation(const Rotary& rotary, int position) : normed(rotary.query_norm) {
        int piece = threadIdx.x % HEAD_LANES;
        Eight frequency = piece < 2 * PAIRED_LANES ? ((const Eight*)rotary.frequencies)[piece % PAIRED_LANES] : Eight{};
        query_norm = key_norm = {1, 1, 1, 1, 1, 1, 1, 1};
        if (normed) query_norm = ((const Eight*)rotary.query_norm)[piece], key_norm = ((const Eight*)rotary.key_norm)[piece];
        UNROLL for (int i = 0; i < 8; i++) {
            float2 by = turn(position, frequency.at[i]);
            cosine.at[i] = by.x, sine.at[i] = piece < PAIRED_LANES ? -by.y : by.y;
        }
    }

    // The whole warp must call it.
    DEVICE uint4 apply(uint4 packed, bool is_key) const {
        Eight x = Eight::from_bf16(packed);
        if (normed) x = x.times(inverse_rms(sum_over<HEAD_LANES>(x.squares())));
        UNROLL for (int i = 0; i < 8; i++) {
            float own = x.at[i] * (is_key ? key_norm.at[i] : query_norm.at[i]);
            x.at[i] = own * cosine.at[i] + __shfl_xor_sync(ALL_LANES, own, PAIRED_LANES) * sine.at[i];
        }
        return x.to_bf16();
    }
};

// A piece of one head of a token's queries, keys and values.
DEVICE uint4 load_piece(const bf16* row, int head, int piece) { return __ldcg((const uint4*)(row + head * HEAD_DIM) + piece); }

// What multiplies a piece of what a query head attended, if GATED.
DEVICE Eight load_gates(const bf16* row, int head, int piece) {
    Eight gates = Eight::from_bf16(load_piece(row, HEADS + 2 * KV_HEADS + head, piece));
    UNROLL for (int i = 0; i < 8; i++) gates.at[i] = logistic(gates.at[i]);
    return gates;
}

// The eight channels that a stored piece of a value holds.
DEVICE uint4 load_value_piece(const bf16* row, int kv_head, int piece) {
    const u32* pairs = (const u32*)(row + (HEADS + KV_HEADS + kv_head) * HEAD_DIM) + piece / 4 * 16 + piece % 4;
    return {__ldcg(pairs), __ldcg(pairs + 4), __ldcg(pairs + 8), __ldcg(pairs + 12)};
}
