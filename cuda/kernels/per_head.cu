// The products on either side of latent attention, in which each head has a matrix of its own: one
// carries its queries into the compressed space, and one expands what it attended to.
//
// A block widens one head's matrix to bf16 in shared memory, and its warpgroups take tiles of 64
// tokens through it from their registers.
#include "latent.cuh"
#include "step.cuh"
#include "wgmma.cuh"

constexpr int THREADS = PLAIN_THREADS, SLAB = 128 * LINE;

struct Arguments : Launch {
    Matrices weights;
    uint4* heads;
};

struct Absorb : Arguments {
    const bf16* queries;
    const float* frequencies;
};

struct Expand : Arguments {
    Operand output;
};

DEVICE u32 own_head() { return blockIdx.x % HEADS; }

// A thread loads its rows in whole pieces, so either they or the matrix must be interleaved in depth.
template <int IN, int OUT, bool ROWS_INTERLEAVED>
struct Product {
    u32 rows[IN / 16][4];

    // Leaves a slab for each 128 results and 64 channels of depth.
    DEVICE static void widen(const Matrices& weights) {
        constexpr int PIECES = IN / 8, PIECE_BYTES = FP8 ? 8 : 16, DEPTH = PIECES * PIECE_BYTES / LINE;
        _Pragma("unroll 16") for (u32 i = threadIdx.x; i < OUT * PIECES; i += THREADS) {
            u32 row = i / 8 % OUT, piece = i / 8 / OUT * 8 + i % 8, byte = piece * PIECE_BYTES;
            u64 block = (own_head() * OUT + row) / BLOCK_LINES * DEPTH + byte / LINE;
            const u8* from = weights.blocks + block * BLOCK + swizzled(row % BLOCK_LINES, byte / 16) + byte % 16;
            uint4 packed = FP8 ? Eight::from_bf16(fp8_to_bf16(__ldg((const uint2*)from))).times(__ldg(weights.scales + block)).to_bf16() : __ldg((const uint4*)from);
            u8* slab = dynamic_shared() + (row / 128 * (IN / 64) + piece / 8) * SLAB;
            u32 pairs[4] = {packed.x, packed.y, packed.z, packed.w};
            if (ROWS_INTERLEAVED) *(uint4*)(slab + swizzled(row % 128, piece)) = packed;
            else UNROLL for (int j = 0; j < 4; j++) ((u32*)(slab + swizzled(row % 128, (piece & 4) + j)))[piece % 4] = pairs[j];
        }
        fence_before_barrier();
        __syncthreads();
    }

    // Loads each of the warpgroup's tiles from `row` of its tokens, and calls `take` with the thread's first token.
    template <class Row, class Take>
    DEVICE void each_tile(const Arguments& a, Row row, Take take) {
        a.admit_next();
        int tokens = a.step->tokens;
        widen(a.weights);
        a.await_inputs();
        ROLLED for (int first = blockIdx.x / HEADS * (THREADS / 2); first + warp_index() / 4 * 64 < tokens; first += gridDim.x / HEADS * (THREADS / 2)) {
            UNROLL for (int h = 0; h < 2; h++) {
                const uint4* pieces = row(min(first + product_row() + 8 * h, tokens - 1)) + threadIdx.x % 4;
                UNROLL for (int k = 0; k < IN / 16; k += 2) {
                    uint4 piece = pieces[2 * k];
                    rows[k][h] = piece.x, rows[k][h + 2] = piece.y, rows[k + 1][h] = piece.z, rows[k + 1][h + 2] = piece.w;
                }
            }
            take(first + product_row(), tokens);
        }
    }

    DEVICE void multiply_span(float (&sum)[64], int span) const {
        u64 slabs = describe(shared_address(dynamic_shared()) + span * (IN / 64) * SLAB);
        begin_products();
        UNROLL for (int k = 0; k < IN / 16; k++) multiply<COLUMNS_IN_LINES>(sum, rows[k], slabs + depth_step(k, SLAB), k);
        commit_products();
        await_products(sum);
    }
};

KERNEL __launch_bounds__(THREADS, 1) absorb(const __grid_constant__ Absorb a) {
    Product<PLAIN, COMPRESSED, false> product;
    u32 quad = threadIdx.x % 4;
    auto query = [&](u64 token) { return (const uint4*)(a.queries + token * (EXPANDED_WIDTH + (QUERY_RANK ? 0 : HEAD_DIM)) + own_head() * (PLAIN + TURNED)); };
    product.each_tile(a, query, [&](int first, int tokens) {
        uint4 turned[2][2];
        UNROLL for (int i = 0; i < 4; i++) {
            int token = min(first + i / 2 * 8, tokens - 1), piece = i % 2 * 4 + quad;
            turned[i / 2][i % 2] = turn_piece(query(token)[PLAIN / 8 + piece], piece, a.step->token[token].position, a.frequencies);
        }
        auto store = [&](int h, int group, uint4 piece) {
            u32 row = row_number(first + 8 * h, own_head());
            if (first + 8 * h < tokens) head_row(a.heads, row)[(4 * group + quad) ^ row % 8] = piece;
        };
        UNROLL for (int i = 0; i < 4; i++) store(i / 2, COMPRESSED / 32 + i % 2, turned[i / 2][i % 2]);
        ROLLED for (int span = 0; span < COMPRESSED / 128; span++) {
            float sum[64];
            product.multiply_span(sum, span);
            UNROLL for (int i = 0; i < 8; i++) store(i / 4, 4 * span + i % 4, channels(sum, i / 4, i % 4).to_bf16());
        }
    });
}

KERNEL __launch_bounds__(THREADS, 1) expand(const __grid_constant__ Expand a) {
    Product<COMPRESSED, PLAIN, true> product;
    product.each_tile(a, [&](u32 token) { return head_row(a.heads, row_number(token, own_head())); }, [&](int first, int tokens) {
        float sum[64];
        product.multiply_span(sum, 0);
        UNROLL for (int h = 0; h < 2; h++) {
            int token = first + 8 * h;
            if (a.output.scales) store_operand<true>(sum, h, 1, a.output, token, own_head() * PLAIN, HEADS * PLAIN, token < tokens);
            else store_operand<false>(sum, h, 1, a.output, token, own_head() * PLAIN, HEADS * PLAIN, token < tokens);
        }
    });
}
