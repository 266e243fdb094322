//! Every kernel compiles for sm_90a. It takes NVRTC and no GPU.

use baton_model::seeded::Seeded;
use baton_model::{Config, Shard};

#[test]
#[ignore = "needs NVRTC"]
fn every_kernel_compiles_for_every_kind_of_head() {
    let last_of_three = Shard { rank: 2, ranks: 3, ..Shard::ALONE };
    for (model, shard) in [
        (Seeded::Llama, Shard::ALONE),
        (Seeded::Qwen3MoeFp8, last_of_three),
        (Seeded::Qwen3NextFp8, Shard::ALONE),
        (Seeded::DeepSeekV3Fp8, Shard::ALONE),
    ] {
        let folder = tempfile::tempdir().unwrap();
        model.write(folder.path()).unwrap();
        let config = Config::read_shard(folder.path(), shard).unwrap();
        // FP8 products need whole scale blocks.
        let config = Config { hidden: config.hidden.next_multiple_of(128), ..config };
        if let Err(error) = baton_cuda::compile_all(&config) {
            panic!("{error}");
        }
    }
}
