// A step as src/descriptor describes it, and how one kernel hands over to the next.
//
// Every kernel is launched before the one ahead of it ends. Until `await_inputs` it may read only
// what no kernel of this step writes: the descriptor, weights and earlier steps' cache.
//
// Some kernels read more, because the one just ahead admits them only after its own wait: the
// experts' second product reads the routing, as gemm and as gemv, decode runs beside prefill, and
// scan and recur run beside solve. Nothing may be launched between them. A guess of experts is
// read early too, as any value will do.
#pragma once
#include "ptx.cuh"

struct Token {
    int id;  // or, if negative, the complement of the row whose last draw it is
    int position;
    int page;
    u8 alone, ends_chunk, is_read, padding;
    int first_split, splits;  // of its attention's results; none if prefill.cu leaves it whole
};

// A run of pages that one lone token attends to.
struct Split {
    int index;  // of its result, as `Step::split` has the longest first
    int token, position;
    int first_key;
    int first_page, pages;  // in `Step::page`
};

// Up to 192 query rows of a longer chunk. A row is one token and one head of a KV head's group.
struct Tile {
    int first_token, cached;  // of the chunk
    int first_row, rows;
    int first_page;
    int part, parts;  // its keys may be split, like a lone token's
};

// Pages that some neighbouring tokens of a latent model attend to. Each block of latent.cu starts
// at the run of its own index.
struct Run {
    int token, tokens;
    int keys;               // that the first token sees, from the run's first page on
    int first_page, pages;  // in `Step::page`
    int result;             // negative if the tokens have no other run
    int joins;              // in their last run, how many they have; their results are neighbours
    int next;               // zero for none
    int alone;              // no other token of the step reads its pages
};

// A chunk as recurrent layers see it. Lone tokens come first.
struct Chunk {
    int first_token, tokens;
    int first_stride;
    int from, to;                   // slots; it starts from nothing if the first is negative
    int snapshot, snapshot_tokens;  // a slot for the state after so many tokens, unless none
};

struct Read {
    u64 noise_key;
    int token, row;
    int given;     // negative to draw
    int logprobs;  // negative for none
    float temperature, top_p, min_p;
    u32 top_k;
};

struct Answer {
    int token;
    float logprob;
    int top_tokens[MAX_TOP_LOGPROBS];
    float top_logprobs[MAX_TOP_LOGPROBS];
};

struct Step {
    int tokens, reads, splits, tiles, read_tiles, lone_chunks;
    int steered;  // its draws wait for a launch that brings the steerings
    const Read* read;
    const Token* token;
    const Split* split;
    const Tile* tile;
    const Tile* read_tile;  // those with a token that is read, which are all that the last layer needs
    const Run* run;
    const Chunk* chunk;
    const int* page;
    Answer* answer;  // in host memory
};

static_assert(sizeof(Token) == TOKEN_BYTES && sizeof(Split) == SPLIT_BYTES && sizeof(Tile) == TILE_BYTES);
static_assert(sizeof(Read) == READ_BYTES && sizeof(Answer) == ANSWER_BYTES && sizeof(Step) == HEADER_BYTES);
static_assert(sizeof(Run) == RUN_BYTES && sizeof(Chunk) == CHUNK_BYTES);

// What every kernel's arguments begin with.
struct Launch {
    const Step* step;
    u64* started;  // null unless the step is being timed

    // Lets the next kernel start and fetch its weights.
    DEVICE void admit_next() const { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

    // Returns once all earlier kernels have ended. Some block of every kernel must call it.
    DEVICE void await_inputs() const {
        asm volatile("griddepcontrol.wait;" ::: "memory");
        if (started && blockIdx.x == 0 && threadIdx.x == 0) {
            u64 nanoseconds;
            asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
            *started = nanoseconds;
        }
    }
};

#define KERNEL extern "C" __global__ void
#define ARGUMENTS const __grid_constant__ Arguments
