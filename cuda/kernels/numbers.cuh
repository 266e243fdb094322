// Number formats, and sums and maxima over neighbouring lanes.
#pragma once
#include "ptx.cuh"

constexpr float FP8_MAX = 448.0f;
constexpr float LOG2_E = 1.4426950408889634f;
#define MINUS_INFINITY __uint_as_float(0xff800000)

__host__ __device__ constexpr int div_ceil(int a, int b) { return (a + b - 1) / b; }

DEVICE u32 pack_bf16(float low, float high) {
    u32 packed;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(packed) : "f"(low), "f"(high));
    return packed;
}
DEVICE u32 pack_f16(float low, float high) {
    u32 packed;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(packed) : "f"(low), "f"(high));
    return packed;
}
DEVICE u32 pack_fp8(float a, float b, float c, float d) {
    u32 packed;
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
        " mov.b32 %0, {low, high}; }"
        : "=r"(packed)
        : "f"(a), "f"(b), "f"(c), "f"(d));
    return packed;
}
DEVICE void widen_fp8(u32 packed, u32& low, u32& high) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(low), "=r"(high)
        : "r"(packed));
}
// Eight FP8 values as bf16. Each one's bits move into place, and a product mends the exponent's bias.
DEVICE uint4 fp8_to_bf16(uint2 packed) {
    auto pair = [](u32 word, u32 bytes) {
        u32 bits = __byte_perm(word, 0, bytes);
        bits = (bits & 0x80008000) | (bits >> 4 & 0x07f007f0);
        asm("mul.bf16x2 %0, %0, %1;" : "+r"(bits) : "r"(0x7b807b80));
        return bits;
    };
    return {pair(packed.x, 0x1404), pair(packed.x, 0x3424), pair(packed.y, 0x1404), pair(packed.y, 0x3424)};
}
DEVICE float low_bf16(u32 packed) { return __uint_as_float(packed << 16); }
DEVICE float high_bf16(u32 packed) { return __uint_as_float(packed & 0xffff0000); }
// For each half, the larger magnitude, with any sign.
DEVICE u32 larger_bf16(u32 a, u32 b) {
    asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}
DEVICE float4 unpack_bf16(uint2 packed) {
    return {low_bf16(packed.x), high_bf16(packed.x), low_bf16(packed.y), high_bf16(packed.y)};
}

// Eight neighbouring channels: 16 bytes of bf16.
struct alignas(16) Eight {
    float at[8];

    DEVICE static Eight from_bf16(uint4 p) {
        return {low_bf16(p.x), high_bf16(p.x), low_bf16(p.y), high_bf16(p.y),
                low_bf16(p.z), high_bf16(p.z), low_bf16(p.w), high_bf16(p.w)};
    }
    DEVICE static Eight from_f16(uint4 p) {
        Eight x;
        UNROLL for (int i = 0; i < 4; i++)
            asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
                : "=f"(x.at[2 * i]), "=f"(x.at[2 * i + 1])
                : "r"((&p.x)[i]));
        return x;
    }
    DEVICE Eight times(float factor) const {
        Eight scaled;
        UNROLL for (int i = 0; i < 8; i++) scaled.at[i] = at[i] * factor;
        return scaled;
    }
    DEVICE float squares() const {
        float sum = 0;
        UNROLL for (int i = 0; i < 8; i++) sum += at[i] * at[i];
        return sum;
    }
    DEVICE float largest() const {
        float most = 0;
        UNROLL for (int i = 0; i < 8; i++) most = fmaxf(most, fabsf(at[i]));
        return most;
    }
    DEVICE uint4 to_bf16() const {
        return {pack_bf16(at[0], at[1]), pack_bf16(at[2], at[3]), pack_bf16(at[4], at[5]), pack_bf16(at[6], at[7])};
    }
    DEVICE uint4 to_f16() const { return {pack_f16(at[0], at[1]), pack_f16(at[2], at[3]), pack_f16(at[4], at[5]), pack_f16(at[6], at[7])}; }
    DEVICE uint2 to_fp8() const { return {pack_fp8(at[0], at[1], at[2], at[3]), pack_fp8(at[4], at[5], at[6], at[7])}; }
};

// The multiplier of 128 FP8 channels whose largest magnitude is given.
DEVICE float fp8_scale(float largest) { return fmaxf(largest, 1e-10f) * (1 / FP8_MAX); }
DEVICE float reciprocal(float x) { return __fdividef(1.0f, x); }

DEVICE float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
DEVICE float logistic(float x) { return reciprocal(1 + __expf(-x)); }
DEVICE float silu(float x) {
    float half = 0.5f * x, tanh;
    asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(half));
    return fmaf(half, tanh, half);
}

// Attention turns scores into powers of two by this factor. A row keeps its reference score until one
// passes it by HEADROOM, which spares most rescaling and costs no precision in floating point.
constexpr float EXPONENT = ATTENTION_SCALE * LOG2_E, HEADROOM = 8;

// Maps floats to integers of the same order, and back.
DEVICE u32 to_rank(float x) { return __float_as_uint(x) ^ (__float_as_int(x) >> 31 | 0x80000000); }
DEVICE float from_rank(u32 rank) { return __uint_as_float(rank ^ (~(int)rank >> 31 | 0x80000000)); }

template <int LANES, int STRIDE = 1>
DEVICE float sum_over(float x) {
    UNROLL for (int gap = LANES / 2 * STRIDE; gap >= STRIDE; gap /= 2) x += __shfl_xor_sync(ALL_LANES, x, gap);
    return x;
}
template <int LANES, int STRIDE = 1>
DEVICE float max_over(float x) {
    UNROLL for (int gap = LANES / 2 * STRIDE; gap >= STRIDE; gap /= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, gap));
    return x;
}
DEVICE float largest_in_warp(float4 x) {
    float most = fmaxf(fmaxf(fabsf(x.x), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w)));
    return __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(most)));
}
