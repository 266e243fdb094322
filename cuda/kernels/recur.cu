// Gated DeltaNet for lone tokens, from the projection to the operand of the output product. A block
// takes one value head of one token, and has its state in registers before its inputs are ready.
// It projects its own two gates, which spares the step a kernel.
#include "delta.cuh"
#include "parts.cuh"

constexpr int THREADS = RECUR_THREADS, WARPS = THREADS / 32, ROUNDS = div_ceil(PIECES, THREADS);

struct Arguments : Layer {
    Stream residual;
    const Eight* norm;
    const u8* gate_weights;
    Operand output;
    int beside_scan;
};

// What the block adds up.
enum Sum { QUERY_SQUARES, KEY_SQUARES, QUERY_KEY, STREAM_SQUARES, RATE, TIME_STEP, SUMS };

struct Shared {
    alignas(16) float sums[SUMS][WARPS];
    alignas(16) float keys_and_queries[WIDTH / 2][2][2];
    float values[WIDTH];
    Eight results[WIDTH / 8], factors[WIDTH / 8];

    DEVICE float total(Sum sum) const {
        float4 a = ((const float4*)sums[sum])[0], b = ((const float4*)sums[sum])[1];
        return (a.x + a.y + a.z + a.w) + (b.x + b.y + b.z + b.w);
    }
};

// One channel of the convolution.
struct Channel {
    float4 taps;
    bf16 inputs[HISTORY + 1];

    DEVICE void recall(const Layer& a, const Chunk& chunk, int head, int part) {
        taps = a.taps_of(head, part)[threadIdx.x % WIDTH];
        UNROLL for (int i = 0; i < HISTORY; i++) inputs[i] = a.input<bf16>(chunk, i - HISTORY, head, part, threadIdx.x % WIDTH);
    }
    DEVICE float convolved() const { return convolve(taps, low_bf16(inputs[0]), low_bf16(inputs[1]), low_bf16(inputs[2]), low_bf16(inputs[3])); }
    DEVICE void keep(State& state, int part) const {
        UNROLL for (int i = 0; i < HISTORY; i++) state.history[i][part][threadIdx.x % WIDTH] = inputs[i + 1];
    }
};

DEVICE uint4 gate_weights(const Arguments& a, int column, int piece) {
    int block = column / BLOCK_LINES * (HIDDEN / 64) + piece / 8;
    return *(const uint4*)(a.gate_weights + block * BLOCK + swizzled(interleaved(column % BLOCK_LINES), piece));
}

KERNEL __launch_bounds__(THREADS, 2) recur(ARGUMENTS a) {
    __shared__ Shared shared;
    a.admit_next();
    int index = blockIdx.x / VALUE_HEADS, head = blockIdx.x % VALUE_HEADS, channel = threadIdx.x % WIDTH;
    if (index >= a.step->lone_chunks) {
        if (index == 0) a.await_inputs();
        return;
    }
    Chunk chunk = a.step->chunk[index];
    float matrix[64];
    a.load(matrix, chunk.from, head);

    // The first half of the threads takes the query and the key, the second the value and its gate.
    bool has_key = warp_index() < WARPS / 2;
    int part = has_key ? QUERY : VALUE;
    Channel first, key;
    first.recall(a, chunk, head, part), key.recall(a, chunk, head, KEY);
    float output_norm = a.output_norm[channel];
    Gates gates(a, head);
    uint4 weights[ROUNDS][2];
    Eight norm[ROUNDS], stream[ROUNDS];
    auto piece = [](int round) { return min(round * THREADS + threadIdx.x, PIECES - 1); };
    UNROLL for (int round = 0; round < ROUNDS; round++) {
        norm[round] = a.norm[piece(round)];
        UNROLL for (int i = 0; i < 2; i++) weights[round][i] = gate_weights(a, rate_column(head) + i * RATIO, piece(round));
    }
    if (!a.beside_scan) a.await_inputs();

    first.inputs[HISTORY] = a.row(chunk.first_token, head, part)[channel];
    key.inputs[HISTORY] = a.row(chunk.first_token, head, part + 1)[channel];
    UNROLL for (int round = 0; round < ROUNDS; round++) {
        u64 at = (u64)chunk.first_token * PIECES + piece(round);
        if (a.residual.scales) stream[round] = Eight::from_f16(a.residual.rows[at]).times(a.residual.scales[chunk.first_token]);
        else stream[round] = ((const Eight*)a.residual.rows)[at];
    }
    float sums[SUMS] = {};
    if (has_key) {
        float q = first.convolved(), k = key.convolved();
        sums[QUERY_SQUARES] = q * q, sums[KEY_SQUARES] = k * k, sums[QUERY_KEY] = q * k;
        shared.keys_and_queries[channel / 2][0][channel % 2] = k, shared.keys_and_queries[channel / 2][1][channel % 2] = q;
    } else {
        shared.values[channel] = first.convolved();
        ((float*)shared.factors)[channel] = output_norm * silu(low_bf16(key.inputs[HISTORY]));
    }
    UNROLL for (int round = 0; round < ROUNDS; round++) {
        if (round * THREADS + threadIdx.x >= PIECES) break;
        sums[STREAM_SQUARES] += stream[round].squares();
        UNROLL for (int i = 0; i < 16; i++)
            sums[RATE + i / 8] += stream[round].at[i % 8] * norm[round].at[i % 8] * Eight::from_bf16(weights[round][i / 8]).at[i % 8];
    }
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] = sum_over<32>(sums[i]);
    if (threadIdx.x % 32 == 0) UNROLL for (int i = 0; i < SUMS; i++) shared.sums[i][threadIdx.x / 32] = sums[i];
    __syncthreads();

    float inverse_rms = rsqrtf(shared.total(STREAM_SQUARES) * (1.0f / HIDDEN) + NORM_EPS);
    float rate = logistic(shared.total(RATE) * inverse_rms), decay = power_of_two(gates.log_decay(shared.total(TIME_STEP) * inverse_rms));
    float key_scale = inverse_length(shared.total(KEY_SQUARES)), query_scale = QUERY_SCALE * inverse_length(shared.total(QUERY_SQUARES));
    float by_key[2] = {}, by_query[2] = {}, change[2];
    UNROLL for (int j = 0; j < 16; j++) {
        float4 both = *(const float4*)shared.keys_and_queries[4 * j + threadIdx.x % 4];
        UNROLL for (int h = 0; h < 2; h++) {
            by_key[h] += matrix[4 * j + 2 * h] * both.x, by_query[h] += matrix[4 * j + 2 * h] * both.z;
            by_key[h] += matrix[4 * j + 2 * h + 1] * both.y, by_query[h] += matrix[4 * j + 2 * h + 1] * both.w;
        }
    }
    UNROLL for (int h = 0; h < 2; h++) {
        int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * h;
        change[h] = rate * key_scale * (shared.values[row] - decay * key_scale * sum_over<4>(by_key[h]));
        ((float*)shared.results)[row] = query_scale * (decay * sum_over<4>(by_query[h]) + change[h] * shared.total(QUERY_KEY));
    }
    UNROLL for (int i = 0; i < 64; i++)
        matrix[i] = decay * matrix[i] + change[i / 2 % 2] * shared.keys_and_queries[i / 4 * 4 + threadIdx.x % 4][0][i % 2];
    auto keep = [&](int slot) {
        a.store(matrix, slot, head), first.keep(a.state(slot, head), part);
        if (has_key) key.keep(a.state(slot, head), KEY);
    };
    keep(chunk.to);
    if (chunk.snapshot_tokens) keep(chunk.snapshot);
    __syncthreads();

    if (threadIdx.x < 32) {
        Eight result = shared.results[channel % 16], factors = shared.factors[channel % 16];
        result = result.times(output_factor(sum_over<16>(result.squares())));
        UNROLL for (int i = 0; i < 8; i++) result.at[i] *= factors.at[i];
        a.output.store(chunk.first_token, head * 16 + channel % 16, OUTPUT_WIDTH, result);
    }
    if (a.beside_scan && blockIdx.x == 0) a.await_inputs();
}
