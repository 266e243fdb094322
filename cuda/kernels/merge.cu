// Joins the splits of each token whose attention was not left whole into a row for the output
// projection. One warp for each 128 channels, which share an FP8 scale.
#include "layout.cuh"
#include "step.cuh"

constexpr int SPANS = div_ceil(QUERY_WIDTH, 128);

struct Arguments : Launch {
    const float4* means;
    const float* masses;
    Operand unquantised;  // if set, the bf16 rows of longer chunks, to quantise as well
    Operand output;
};

template <int IN_FLIGHT>
DEVICE void merge(const Arguments& a) {
    a.admit_next();
    u32 warp = (blockIdx.x * blockDim.x + threadIdx.x) / 32, row = warp / SPANS;
    int quad = warp % SPANS * 32 + threadIdx.x % 32;
    bool real = row < a.step->tokens && quad < QUERY_WIDTH / 4;
    Token token = real ? a.step->token[row] : Token{};
    // A warp that waited for nothing would keep the next kernel off its multiprocessor.
    bool idle = !real || (token.splits ? token.splits == 1 && HEAD_IS_SPAN : !a.unquantised.values);
    if (!idle || warp == 0) a.await_inputs();
    if (idle) return;

    float4 sum = token.splits ? float4{} : unpack_bf16(a.unquantised.at<uint2>(row, quad * 8, QUERY_WIDTH / 64));
    float reference = MINUS_INFINITY, total = token.splits ? 0 : 1;
    for (int done = 0; done < token.splits; done += IN_FLIGHT) {
        const float4* first_mean = a.means + (u64)(token.first_split + done) * (QUERY_WIDTH / 4) + quad;
        const float* first_mass = a.masses + (token.first_split + done) * HEADS + quad * 4 / HEAD_DIM;
        float4 means[IN_FLIGHT];
        float masses[IN_FLIGHT], next = reference;
        UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
            bool exists = done + i < token.splits;
            means[i] = exists ? first_mean[i * (QUERY_WIDTH / 4)] : float4{};
            masses[i] = exists ? first_mass[i * HEADS] : MINUS_INFINITY;
        }
        UNROLL for (int i = 0; i < IN_FLIGHT; i++) next = fmaxf(next, masses[i]);
        float kept = power_of_two(reference - next);
        sum = {sum.x * kept, sum.y * kept, sum.z * kept, sum.w * kept}, total *= kept, reference = next;
        UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
            float share = power_of_two(masses[i] - next);
            sum = {sum.x + share * means[i].x, sum.y + share * means[i].y, sum.z + share * means[i].z, sum.w + share * means[i].w};
            total += share;
        }
    }
    float factor = reciprocal(total);
    if (a.output.scales) {
        sum = {sum.x * factor, sum.y * factor, sum.z * factor, sum.w * factor};
        float scale = fp8_scale(largest_in_warp(sum)), inverse = reciprocal(scale);
        a.output.at<u32>(row, quad * 4, SPANS) = pack_fp8(sum.x * inverse, sum.y * inverse, sum.z * inverse, sum.w * inverse);
        if (threadIdx.x % 32 == 0) a.output.scales[Operand::line(row, quad / 32, SPANS)] = scale;
    } else {
        a.output.at<uint2>(row, quad * 8, QUERY_WIDTH / 64) = {pack_bf16(sum.x * factor, sum.y * factor), pack_bf16(sum.z * factor, sum.w * factor)};
    }
}

// For few tokens with many splits each, and the reverse.
KERNEL merge_deep(ARGUMENTS a) { merge<20>(a); }
KERNEL merge_wide(ARGUMENTS a) { merge<5>(a); }
