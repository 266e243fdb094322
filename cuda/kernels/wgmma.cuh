// Warpgroup products: 64 rows by 64 or 128 columns by 32 bytes, on swizzled shared memory.
//
// Thread t holds, in sum[4j + 2h + b], row 16 (t / 32) + t % 32 / 4 + 8h and column 8j + 2 (t % 4) + b.
#pragma once
#include "layout.cuh"

// Describes lines of 128 bytes. `next_block` matters only where the lines run across the columns.
DEVICE u64 describe(u32 address, u32 next_block = 16) {
    constexpr u64 SWIZZLE_128 = 1ull << 62, EIGHT_LINES = (1024ull >> 4) << 32;
    return SWIZZLE_128 | EIGHT_LINES | (next_block >> 4) << 16 | (address & 0x3ffff) >> 4;
}

// Describes columns of 16-byte pieces, a piece for each row, which are not swizzled.
DEVICE u64 describe_pieces(u32 address, u32 next_column) { return (128ull >> 4) << 32 | (next_column >> 4) << 16 | (address & 0x3ffff) >> 4; }

// Products may read what threads, and not bulk copies, wrote to shared memory only past a fence: the
// writers' before a barrier, or the readers' after it.
DEVICE void fence_before_barrier() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void fence_after_barrier() {
    asm volatile("fence.proxy.async::generic.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the last PENDING commits, after which `sum` may be read.
template <int PENDING = 0, int N>
DEVICE void await_products(float (&sum)[N]) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
    UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+f"(sum[i])::"memory");
}

#define SUM_4(i) "+f"(sum[i]), "+f"(sum[i + 1]), "+f"(sum[i + 2]), "+f"(sum[i + 3])
#define SUM_16(i) SUM_4(i), SUM_4(i + 4), SUM_4(i + 8), SUM_4(i + 12)
#define SUM_32 SUM_16(0), SUM_16(16)
#define SUM_64 SUM_32, SUM_16(32), SUM_16(48)
#define NAMES_32                                                              \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_64                                                                                   \
    NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
             "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA(size, form, flag, operands, ...)                                                             \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, " flag ", 0; wgmma.mma_async.sync.aligned." form " {" \
                 NAMES_##size "}, " operands "; }"                                                         \
                 : SUM_##size                                                                              \
                 : __VA_ARGS__, "r"((int)add))

// Whether each line of b holds one column of the result, or one step of the depth, which only bf16 may.
enum Lines { COLUMNS_IN_LINES, DEPTH_IN_LINES };

// sum (+)= a b
template <bool FP8_OPERANDS, Lines B = COLUMNS_IN_LINES, int N>
DEVICE void multiply(float (&sum)[N], u64 a, u64 b, bool add) {
    if constexpr (FP8_OPERANDS && N == 64)
        WGMMA(64, "m64n128k32.f32.e4m3.e4m3", "%66", "%64, %65, add, 1, 1", "l"(a), "l"(b));
    else if constexpr (FP8_OPERANDS)
        WGMMA(32, "m64n64k32.f32.e4m3.e4m3", "%34", "%32, %33, add, 1, 1", "l"(a), "l"(b));
    else if constexpr (N == 64)
        WGMMA(64, "m64n128k16.f32.bf16.bf16", "%67", "%64, %65, add, 1, 1, 0, %66", "l"(a), "l"(b), "n"((int)B));
    else
        WGMMA(32, "m64n64k16.f32.bf16.bf16", "%35", "%32, %33, add, 1, 1, 0, %34", "l"(a), "l"(b), "n"((int)B));
}

// The same in bf16, with a in registers.
template <Lines B = DEPTH_IN_LINES, int N>
DEVICE void multiply(float (&sum)[N], const u32 (&a)[4], u64 b, bool add = true) {
    if constexpr (N == 64)
        WGMMA(64, "m64n128k16.f32.bf16.bf16", "%70", "{%64, %65, %66, %67}, %68, add, 1, 1, %69", "r"(a[0]), "r"(a[1]),
              "r"(a[2]), "r"(a[3]), "l"(b), "n"((int)B));
    else
        WGMMA(32, "m64n64k16.f32.bf16.bf16", "%38", "{%32, %33, %34, %35}, %36, add, 1, 1, %37", "r"(a[0]), "r"(a[1]),
              "r"(a[2]), "r"(a[3]), "l"(b), "n"((int)B));
}

// What to add to the description of a run of blocks for step k of their depth in bf16.
DEVICE int depth_step(int k, int next_block = BLOCK) { return (k / 4 * next_block + k % 4 * 32) >> 4; }

// This thread's first row among the block's, for warpgroups that stack their products.
DEVICE int product_row() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }

// With interleaved columns, channels 32 group + 8 (t % 4) onwards of the thread's row h.
template <int N>
DEVICE Eight channels(const float (&sum)[N], int h, int group) {
    Eight eight;
    UNROLL for (int i = 0; i < 8; i++) eight.at[i] = sum[16 * group + 4 * (i / 2) + 2 * h + i % 2];
    return eight;
}

// Stores the thread's part of row h, times `factor`, in an operand `width` channels wide, from
// channel `first`. The whole warp must call it.
template <bool AS_FP8, int N>
DEVICE void store_operand(const float (&sum)[N], int h, float factor, const Operand& to, u32 row, u32 first, u32 width, bool wanted) {
    u32 own = first + threadIdx.x % 4 * 8;
    if constexpr (AS_FP8) {
        float largest = 0;
        UNROLL for (int group = 0; group < 4; group++) largest = fmaxf(largest, channels(sum, h, group).largest());
        float unit = fp8_scale(max_over<4>(largest)), inverse = reciprocal(unit);
        if (!wanted) return;
        UNROLL for (int group = 0; group < 4; group++)
            to.at<uint2>(row, own + 32 * group, width / 128) = channels(sum, h, group).times(inverse).to_fp8();
        if (own == first) to.scales[Operand::line(row, first / 128, width / 128)] = unit * factor;
    } else {
        UNROLL for (int group = 0; group < N / 16; group++)
            if (wanted && first + 32 * group < width)
                to.at<uint4>(row, 2 * (own + 32 * group), width / 64) = channels(sum, h, group).times(factor).to_bf16();
    }
}
