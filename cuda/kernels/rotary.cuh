// Norms and rotates heads, eight channels a thread, and stores keys and values in a page.
#pragma once
#include "layout.cuh"

constexpr int HEAD_LANES = HEAD_DIM / 8;

struct Rotary {
    const float* frequencies;
    const float *query_norm, *key_norm;  // both null if heads are not normed
};

// One thread's share of the rotation at one position. It reads only weights.
struct Rotation {
    Eight cosine, sine, query_norm, key_norm;
    bool normed;

    DEVICE Rotation(const Rotary& rotary, int position) : normed(rotary.query_norm) {
        int piece = threadIdx.x % HEAD_LANES;
        Eight frequency = ((const Eight*)rotary.frequencies)[piece % (HEAD_LANES / 2)];
        query_norm = key_norm = {1, 1, 1, 1, 1, 1, 1, 1};
        if (normed) query_norm = ((const Eight*)rotary.query_norm)[piece], key_norm = ((const Eight*)rotary.key_norm)[piece];
        UNROLL for (int i = 0; i < 8; i++) {
            // The fast sine is accurate only near zero, so whole turns go first, with 2 pi in two parts.
            float angle = __fmul_rn(position, frequency.at[i]), turns = rintf(angle * 0.15915494f);
            angle = fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle));
            cosine.at[i] = __cosf(angle);
            sine.at[i] = piece < HEAD_LANES / 2 ? -__sinf(angle) : __sinf(angle);
        }
    }

    // The whole warp must call it.
    DEVICE uint4 apply(uint4 packed, bool is_key) const {
        Eight x = Eight::from_bf16(packed);
        if (normed) x = x.times(rsqrtf(sum_over<HEAD_LANES>(x.squares()) * (1.0f / HEAD_DIM) + NORM_EPS));
        UNROLL for (int i = 0; i < 8; i++) {
            float own = x.at[i] * (is_key ? key_norm.at[i] : query_norm.at[i]);
            x.at[i] = own * cosine.at[i] + __shfl_xor_sync(ALL_LANES, own, HEAD_LANES / 2) * sine.at[i];
        }
        return x.to_bf16();
    }
};

// The eight channels that a stored piece of a value holds.
DEVICE uint4 load_value_piece(const bf16* head, int piece) {
    const u32* pairs = (const u32*)head + piece / 4 * 16 + piece % 4;
    return {pairs[0], pairs[4], pairs[8], pairs[12]};
}
