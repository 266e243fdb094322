//! Every kernel compiles for sm_90a. It takes NVRTC and no GPU.

use baton_model::Config;
use baton_model::seeded::Seeded;

#[test]
#[ignore = "needs NVRTC"]
fn every_kernel_compiles_for_both_head_sizes() {
    for model in [Seeded::Llama, Seeded::Qwen3MoeFp8] {
        let folder = tempfile::tempdir().unwrap();
        model.write(folder.path()).unwrap();
        let config = Config::read(folder.path()).unwrap();
        // FP8 products need whole scale blocks.
        let config = Config { hidden: config.hidden.next_multiple_of(128), ..config };
        if let Err(error) = baton_cuda::compile_all(&config) {
            panic!("{error}");
        }
    }
}
