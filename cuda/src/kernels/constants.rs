//! Numbers on which the host and the kernels must agree. Every kernel is compiled with them.

macro_rules! constants {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $value:expr;)*) => {
        $($(#[$doc])* pub const $name: $type = $value;)*
        pub(super) const ALL: &[(&str, usize)] = &[$((stringify!($name), $name as usize)),*];
    };
}

constants! {
    /// Tokens in a page.
    PAGE_TOKENS: u32 = 64;
    /// Rows in a tile of activations.
    OPERAND_ROWS: usize = 128;
    /// The most partial sums into which a product's depth is split.
    MAX_PARTS: usize = 8;
    /// Experts' counters lie a cache line apart, so that additions to different ones do not queue.
    COUNTER_BYTES: usize = 128;

    GEMM_THREADS: usize = 384;
    /// Stages of `gemm` for tiles of each width.
    STAGES_256: usize = 4;
    STAGES_128: usize = 6;
    STAGES_64: usize = 7;

    /// The most tokens that `gemv` takes.
    GEMV_TOKENS: usize = 8;
    /// A product that it adds to so few columns stages only so many bytes of rows.
    GEMV_NARROW: usize = 2048;
    GEMV_SMALL_ROWS: usize = 40 << 10;
    GEMV_WARPS: usize = 16;
    /// The most units that a warp of `gemv` keeps in flight.
    GEMV_SLOTS: usize = 4;
    /// Bytes between staged rows, which puts them half a line out of step so that two can be read at once.
    GEMV_ROW_GAP: usize = 64;

    PREFILL_STAGES: usize = 5;

    DECODE_THREADS: usize = 128;
    /// The most pages that a block of decode attention keeps in flight.
    MAX_DECODE_STAGES: usize = 8;

    /// Query rows in a tile of latent attention, and the pages that its block holds.
    LATENT_ROWS: usize = 64;
    LATENT_STAGES: usize = 3;
    /// Steps of 16 channels for which it keeps the queries in shared memory.
    LATENT_SHARED_STEPS: usize = 5;
    LATENT_THREADS: usize = 384;

    /// One value head of one layer in a slot of recurrent state.
    STATE_BYTES: usize = 67_840;
    RECUR_THREADS: usize = 256;
    /// Tokens that `scan` takes at a time, and the most chunks in a launch of it and of `solve`.
    STRIDE_TOKENS: u32 = 64;
    BATCH_CHUNKS: usize = 32;
    /// What `solve` leaves for each key head and each value head of a stride.
    SOLVED_KEY_BYTES: usize = 32_768;
    SOLVED_VALUE_BYTES: usize = 33_408;
    SOLVE_THREADS: usize = 512;
    SOLVE_SHARED: usize = 192 << 10;
    SCAN_THREADS: usize = 512;
    SCAN_SHARED: usize = 227 << 10;

    /// Blocks that share a row of logits, and threads in each.
    SAMPLE_BLOCKS: usize = 8;
    SAMPLE_THREADS: usize = 512;
    /// The most pages that a launch of `copy_pages` names on each side, within 4 KiB of arguments.
    LISTED_PAGES: usize = 496;
    /// Bytes that a block of `copy_pages` moves.
    COPIED_BYTES: usize = 8 << 10;
    /// Threads in a block of `embed`, `norm`, `per_head`, `join_runs`, `widen` or `copy_pages`.
    PLAIN_THREADS: usize = 256;
}
