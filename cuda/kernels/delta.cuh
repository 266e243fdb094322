// What the Gated DeltaNet kernels share: a slot's state, the convolution and the gates.
//
// A value head remembers a matrix H, of value channels by key channels. Each token makes it
// decay H + rate (v - decay H k) k^T, and reads H q.
#pragma once
#include "layout.cuh"
#include "step.cuh"

// Channels in a head, and the earlier tokens that the convolution sees.
constexpr int WIDTH = 128, HISTORY = 3;
constexpr int RATIO = VALUE_HEADS / KEY_HEADS, OUTPUT_WIDTH = VALUE_HEADS * WIDTH;
constexpr int PROJECTED_WIDTH = 2 * (KEY_HEADS + VALUE_HEADS) * WIDTH;
constexpr float LENGTH_EPS = 1e-6f, QUERY_SCALE = 0.08838834764831845f;

// All but the last are convolved.
enum Part { QUERY, KEY, VALUE, OUTPUT_GATE };

// One value head of one slot. It has its own copy of its key head's history, so no two blocks
// write the same state.
struct State {
    float4 matrix[16][256];  // as two warpgroups hold a product's sums
    bf16 history[HISTORY][OUTPUT_GATE][WIDTH];
};
static_assert(sizeof(State) == STATE_BYTES);

struct Layer : Launch {
    const bf16* projected;  // for each token and key head: q, k, its values, their output gates
    const float4* taps;     // for each channel: all q, all k, all v
    const float *decays, *time_biases, *output_norm;
    State* states;

    DEVICE State& state(int slot, int head) const { return states[(u64)slot * VALUE_HEADS + head]; }

    DEVICE const bf16* row(u64 token, int head, int part) const {
        int within = part < VALUE ? part : VALUE + (part - VALUE) * RATIO + head % RATIO;
        return projected + token * PROJECTED_WIDTH + (head / RATIO * (2 + 2 * RATIO) + within) * WIDTH;
    }

    DEVICE const float4* taps_of(int head, int part) const { return taps + (part * KEY_HEADS + (part == VALUE ? head : head / RATIO)) * WIDTH; }

    // Piece `index` of the convolution's input at `offset` in a chunk, which may be before its start.
    template <class Piece>
    DEVICE Piece input(const Chunk& chunk, int offset, int head, int part, int index) const {
        const bf16* from = offset < 0 ? state(chunk.from, head).history[HISTORY + offset][part] : row(chunk.first_token + offset, head, part);
        return offset < 0 && chunk.from < 0 ? Piece{} : ((const Piece*)from)[index];
    }

    DEVICE void load(float (&matrix)[64], int slot, int head) const {
        UNROLL for (int j = 0; j < 16; j++) {
            float4 four = slot < 0 ? float4{} : __ldcs(&state(slot, head).matrix[j][threadIdx.x % 256]);
            matrix[4 * j] = four.x, matrix[4 * j + 1] = four.y, matrix[4 * j + 2] = four.z, matrix[4 * j + 3] = four.w;
        }
    }

    DEVICE void store(const float (&matrix)[64], int slot, int head) const {
        UNROLL for (int j = 0; j < 16; j++)
            __stcs(&state(slot, head).matrix[j][threadIdx.x % 256], {matrix[4 * j], matrix[4 * j + 1], matrix[4 * j + 2], matrix[4 * j + 3]});
    }
};

// Where a value head's rate lies among the projected gates. Its time step is RATIO further.
DEVICE int rate_column(int head) { return head / RATIO * 2 * RATIO + head % RATIO; }

// Turns a token's projected time step into the binary logarithm of its decay.
struct Gates {
    float speed, bias;

    DEVICE Gates(const Layer& layer, int head) : speed(LOG2_E * layer.decays[head]), bias(layer.time_biases[head]) {}
    DEVICE float log_decay(float x) const { return speed * (fmaxf(x + bias, 0) + log1pf(__expf(-fabsf(x + bias)))); }
};

DEVICE float convolve(float4 taps, float oldest, float older, float old, float now) {
    return silu(taps.x * oldest + taps.y * older + taps.z * old + taps.w * now);
}

DEVICE float inverse_length(float squares) { return rsqrtf(squares + LENGTH_EPS); }
DEVICE float output_factor(float squares) { return rsqrtf(squares * (1.0f / WIDTH) + NORM_EPS); }
