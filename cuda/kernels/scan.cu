// Carries Gated DeltaNet's state through a chunk of several tokens, a stride at a time, as solve.cu
// makes them ready. A block takes one value head of one chunk.
//
// Two warpgroups hold the state as sums, 64 value channels each, so every product of strides.cuh
// is made transposed. Two more norm, gate and quantise the outputs, and their first warp loads.
#include "strides.cuh"

constexpr int STAGES = 3, OUTPUTS = 2;

struct Arguments : Batch {
    Operand output;
};

struct Buffers {
    struct {
        KeyTiles keys;
        ValueTiles tiles;
    } stages[STAGES];
    u8 outputs[OUTPUTS][2][BLOCK];
    Decays decays[STAGES];
    Eight norm[WIDTH / 8];
    Barrier full[STAGES], made[OUTPUTS], taken[OUTPUTS];  // when outputs are made, their stage is free
};
static_assert(sizeof(Buffers) <= SCAN_SHARED);

// Brings in a chunk's strides for one value head. A whole warp uses it.
struct Loader {
    Solved* first;
    int head, count, seen = 0;

    // It takes all the flags that it finds up, so that it seldom has to look.
    DEVICE void await_solved(int stride) {
        while (seen <= stride) {
            int lane = threadIdx.x % 32;
            u32 ready, *flag = &first[min(seen + lane, count - 1) * KEY_HEADS].heads[head].ready;
            asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(ready) : "l"(flag) : "memory");
            int found = __clz(__brev(__ballot_sync(ALL_LANES, ready != 1 || seen + lane >= count)));
            if (lane < found) *flag = 0;
            seen += found;
            __syncwarp();
            asm volatile("fence.proxy.async.global;" ::: "memory");
        }
    }

    DEVICE void load(u32 stride, Buffers& buffers) const {
        if (!one_lane()) return;
        const Solved& solved = first[stride * KEY_HEADS];
        u32 slot = stride % STAGES;
        Barrier& full = buffers.full[slot];
        full.expect(sizeof(KeyTiles) + sizeof(ValueTiles) + sizeof(Decays));
        copy_bulk(shared_address(&buffers.stages[slot].keys), &solved.keys, sizeof(KeyTiles), full, read_again());
        copy_bulk(shared_address(&buffers.stages[slot].tiles), &solved.heads[head].tiles, sizeof(ValueTiles), full, read_once());
        copy_bulk(shared_address(&buffers.decays[slot]), &solved.heads[head].decays, sizeof(Decays), full, read_once());
    }
};

// Starts sum (+)= a b^T, for a block b.
DEVICE void multiply_block(float (&sum)[32], const Packed& a, const u8* b, bool adds) {
    UNROLL for (int k = 0; k < 4; k++) multiply<COLUMNS_IN_LINES>(sum, a[k], describe(shared_address(b)) + depth_step(k), adds || k);
    commit_products();
}

DEVICE void arrive_as_warp(Barrier& barrier) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) barrier.arrive();
}

DEVICE void carry_state(const Arguments& a, const Chunk& chunk, int head, Buffers& buffers) {
    float state[64];
    a.load(state, chunk.from, head);
    // The lane's line and piece among the warp's 16 channels of the first 16 tokens.
    int warp = threadIdx.x % 256 / 32, lane = threadIdx.x % 32;
    int own = warp / 4 * BLOCK + swizzled(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2);
    Ring ring, out;
    int count = __shfl_sync(ALL_LANES, strides(chunk), 0), snapshot = __shfl_sync(ALL_LANES, strides_to_snapshot(chunk), 0);
    ROLLED for (int stride = 1; stride <= count; stride++, ring.advance(STAGES), out.advance(OUTPUTS)) {
        const ValueTiles& tiles = buffers.stages[ring.slot].tiles;
        const Decays& decays = buffers.decays[ring.slot];
        u32 keys = shared_address(&buffers.stages[ring.slot].keys), rounded[8][4];
        UNROLL for (int i = 0; i < 32; i++) rounded[i / 4][i % 4] = pack_bf16(state[2 * i], state[2 * i + 1]);
        buffers.full[ring.slot].wait(ring.lap);

        float sum[64];  // the state by the keys, then by the queries
        begin_products();
        UNROLL for (int k = 0; k < WIDTH / 16; k++) multiply<COLUMNS_IN_LINES>(sum, rounded[k], describe(keys) + key_step(k), k);
        commit_products();
        await_products(sum);

        Packed packed, carried;
        float changes[32], outputs[32];
        UNROLL for (int k = 0; k < 4; k++) {
            u32 values[4];
            load_matrices_transposed(values, shared_address(tiles.values) + own + k * 16 * LINE);
            UNROLL for (int i = 4 * k; i < 4 * k + 4; i++) {
                float2 by = columns(decays.so_far, i / 2);
                packed[i / 4][i % 4] = pack_bf16(low_bf16(values[i % 4]) - by.x * sum[2 * i], high_bf16(values[i % 4]) - by.y * sum[2 * i + 1]);
                outputs[2 * i] = by.x * sum[32 + 2 * i], outputs[2 * i + 1] = by.y * sum[33 + 2 * i];
            }
        }
        begin_products();
        multiply_block(changes, packed, tiles.solve, false);
        float decay = decays.so_far[STRIDE - 1];
        UNROLL for (int i = 0; i < 64; i++) state[i] *= decay;
        await_products(changes);

        UNROLL for (int i = 0; i < 16; i++) {
            float2 by = columns(decays.carry, i / 2);
            packed[i / 4][i % 4] = pack_bf16(changes[2 * i], changes[2 * i + 1]), carried[i / 4][i % 4] = pack_bf16(by.x * changes[2 * i], by.y * changes[2 * i + 1]);
        }
        begin_products();
        multiply_block(outputs, packed, tiles.mix, true);
        UNROLL for (int k = 0; k < 4; k++) multiply(state, carried[k], describe(keys, 2 * BLOCK) + (k * 16 * LINE >> 4));
        commit_products();
        await_products<1>(outputs);

        UNROLL for (int i = 0; i < 16; i++) packed[i / 4][i % 4] = pack_bf16(outputs[2 * i], outputs[2 * i + 1]);
        buffers.taken[out.slot].wait(out.lap ^ 1);
        UNROLL for (int k = 0; k < 4; k++) store_matrices<true>(shared_address(buffers.outputs[out.slot]) + own + k * 16 * LINE, packed[k]);
        await_products(state);
        arrive_as_warp(buffers.made[out.slot]);
        if (stride == snapshot) a.store(state, chunk.snapshot, head);
    }
    a.store(state, chunk.to, head);
}

// Eight threads take a token of each half of a stride, 16 channels each. The output gates are all
// asked for at once, as a wait for one load is a wait for later ones too.
template <bool AS_FP8>
DEVICE void finish_outputs(const Arguments& a, const Chunk& chunk, int head, Buffers& buffers) {
    int first_line = threadIdx.x / 8, piece = threadIdx.x % 8, count = __shfl_sync(ALL_LANES, strides(chunk), 0);
    const uint4* first_gates = (const uint4*)a.row(chunk.first_token, head, OUTPUT_GATE) + piece;
    auto gates_of = [&](int token) { return first_gates + (u64)min(token, chunk.tokens - 1) * (PROJECTED_WIDTH / 8); };
    Loader loader{a.solved + (chunk.first_stride - a.chunk(0).first_stride) * KEY_HEADS + head / RATIO, head % RATIO, count};
    bool loads = warp_index() == 0;
    ROLLED for (int i = 0; loads && i < min(count, STAGES); i++) loader.await_solved(i), loader.load(i, buffers);
    ROLLED for (u32 stride = 0; stride < count; stride++) {
        Span span(chunk, stride);
        uint4 gates[2][2];
        UNROLL for (int i = 0; i < 4; i++) gates[i / 2][i % 2] = __ldcs(gates_of(span.start + first_line + i / 2 * 32) + i % 2 * 8);
        prefetch_line(gates_of(span.start + STRIDE + threadIdx.x / 4) + piece % 2 * 8);
        loads &= stride + STAGES < count;
        if (loads) loader.await_solved(stride + STAGES);
        buffers.made[stride % OUTPUTS].wait(stride / OUTPUTS % 2);
        if (loads) loader.load(stride + STAGES, buffers);
        UNROLL for (int round = 0; round < 2; round++) {
            int line = first_line + 32 * round, token = chunk.first_token + span.start + line;
            Eight x[2];
            float squares = 0;
            UNROLL for (int half = 0; half < 2; half++) {
                x[half] = Eight::from_bf16(*(const uint4*)&buffers.outputs[stride % OUTPUTS][half][swizzled(line, piece)]);
                Eight gate = Eight::from_bf16(gates[round][half]), norm = buffers.norm[8 * half + piece];
                squares += x[half].squares();
                UNROLL for (int i = 0; i < 8; i++) x[half].at[i] *= norm.at[i] * silu(gate.at[i]);
            }
            float largest = fmaxf(x[0].largest(), x[1].largest());
            UNROLL for (int gap = 1; gap < 8; gap *= 2)
                squares += __shfl_xor_sync(ALL_LANES, squares, gap), largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, gap));
            float factor = output_factor(squares), unit = fp8_scale(largest);
            if (line >= span.tokens) continue;
            UNROLL for (int half = 0; half < 2; half++) {
                int channel = head * WIDTH + 64 * half + 8 * piece;
                if (AS_FP8) a.output.at<uint2>(token, channel, VALUE_HEADS) = x[half].times(reciprocal(unit)).to_fp8();
                else a.output.at<uint4>(token, 2 * channel, 2 * VALUE_HEADS) = x[half].times(factor).to_bf16();
            }
            if (AS_FP8 && piece == 0) a.output.scales[Operand::line(token, head, VALUE_HEADS)] = unit * factor;
        }
        arrive_as_warp(buffers.taken[stride % OUTPUTS]);
    }
}

// Keeps what the convolution needs after so many tokens. One warp calls it.
DEVICE void keep_history(const Arguments& a, const Chunk& chunk, int head, int part, int tokens, int slot) {
    uint2 last[HISTORY];
    UNROLL for (int i = 0; i < HISTORY; i++) last[i] = a.input<uint2>(chunk, tokens - HISTORY + i, head, part, threadIdx.x % 32);
    UNROLL for (int i = 0; i < HISTORY; i++) ((uint2*)a.state(slot, head).history[i][part])[threadIdx.x % 32] = last[i];
}

KERNEL __launch_bounds__(SCAN_THREADS, 1) scan(ARGUMENTS a) {
    // Lone tokens follow, and run beside this kernel on the strength of the wait in solve.cu.
    a.admit_next();
    // There is no room to align it by hand, and nothing lies before it.
    extern __shared__ __align__(1024) u8 all_shared[];
    Buffers& buffers = *(Buffers*)all_shared;
    int warp = warp_index(), index = blockIdx.x / VALUE_HEADS, head = blockIdx.x % VALUE_HEADS;
    if (threadIdx.x < STAGES) buffers.full[threadIdx.x].init(1), publish_barriers();
    if (threadIdx.x < OUTPUTS) buffers.made[threadIdx.x].init(8), buffers.taken[threadIdx.x].init(8);
    if (threadIdx.x < WIDTH) ((float*)buffers.norm)[threadIdx.x] = a.output_norm[threadIdx.x];
    Chunk chunk = a.chunk(index);
    __syncthreads();
    if (warp >= 8) {
        take_registers<192>();
        carry_state(a, chunk, head, buffers);
    } else {
        give_up_registers<64>();
        if (a.output.scales) finish_outputs<true>(a, chunk, head, buffers);
        else finish_outputs<false>(a, chunk, head, buffers);
        // All strides are solved, so nothing reads the old history any more.
        if (warp > VALUE) return;
        if (chunk.snapshot_tokens) keep_history(a, chunk, head, warp, chunk.snapshot_tokens, chunk.snapshot);
        keep_history(a, chunk, head, warp, chunk.tokens, chunk.to);
        if (blockIdx.x == 0) a.await_inputs();
    }
}
