//! How a model is split over ranks, and what becomes of an exchange that is left half done.

use std::sync::{Arc, mpsc};

use baton_model::Parallelism::{Data, Tensor};
use baton_model::seeded::{Draft, Seeded, peers};
use baton_model::{Checkpoint, Config, Endpoint, Error, Link, Parallelism, Peers, Result, Shard};
use bytes::Bytes;
use serde_json::{Value, json};

fn group(ranks: u32, parallelism: Parallelism) -> impl Iterator<Item = Shard> {
    Shard { rank: 0, ranks, parallelism }.group()
}

/// One rank's view of a seeded config with some keys replaced, from a folder with no weights.
fn view(draft: &Draft, changes: &Value, shard: Shard) -> Result<Config> {
    let (dir, mut keys) = (tempfile::tempdir().unwrap(), draft.config.as_object().unwrap().clone());
    keys.extend(changes.as_object().unwrap().clone());
    std::fs::write(dir.path().join("config.json"), Value::from(keys).to_string()).unwrap();
    Config::read_shard(dir.path(), shard)
}

#[test]
fn heads_and_dense_mlps_are_split_unevenly_and_kv_heads_copied() {
    let parts = |model: Seeded, changes, ranks, parallelism| -> Vec<_> {
        let draft = model.draft();
        let views = group(ranks, parallelism).map(|shard| view(&draft, &changes, shard).unwrap());
        views.map(|config| (config.heads, config.kv_heads, config.dense_inner)).collect()
    };
    assert_eq!(parts(Seeded::Qwen3Moe, json!({}), 2, Data), [(4, 2, 192); 2]);
    assert_eq!(parts(Seeded::GraniteMoe, json!({}), 3, Tensor), [(2, 1, 0), (1, 1, 0), (1, 1, 0)]);
    let odd =
        json!({ "num_attention_heads": 6, "num_key_value_heads": 3, "intermediate_size": 300 });
    assert_eq!(parts(Seeded::Qwen3, odd, 2, Tensor), [(2, 1, 128), (4, 2, 172)]);
    let widths = [128, 256, 128, 256].map(|inner| (1, 1, inner));
    assert_eq!(parts(Seeded::Qwen3Fp8, json!({ "intermediate_size": 768 }), 4, Tensor), widths);
}

#[test]
fn a_split_that_cannot_be_made_is_refused_by_name_on_every_rank() {
    for (model, changes, ranks, parallelism, cause) in [
        (Seeded::Llama, json!({}), 2, Data, "no experts; use more groups"),
        (Seeded::Qwen3Moe, json!({}), 8, Data, "only 7 experts"),
        (Seeded::Qwen3Moe, json!({ "num_experts": 3 }), 4, Tensor, "only 3 experts"),
        (Seeded::Llama, json!({}), 4, Tensor, "only 3 query heads"),
        (Seeded::Qwen3Moe, json!({}), 4, Tensor, "192 channels is cut only at multiples of 64"),
        (Seeded::Qwen3Fp8, json!({}), 4, Tensor, "384 channels is cut only at multiples of 128"),
        (Seeded::Qwen3MoeFp8, json!({ "head_dim": 64 }), 3, Tensor, "would cut an FP8 block"),
        (Seeded::Qwen3NextFp8, json!({}), 4, Tensor, "only 2 key heads"),
        (
            Seeded::Qwen3NextFp8,
            json!({ "linear_value_head_dim": 32 }),
            2,
            Tensor,
            "recurrent heads would cut",
        ),
    ] {
        let draft = model.draft();
        for shard in group(ranks, parallelism) {
            let message = view(&draft, &changes, shard).unwrap_err().to_string();
            assert!(message.contains(cause), "`{message}` lacks `{cause}`");
        }
    }
    let outside = Shard { rank: 1, ..Shard::ALONE };
    let message = view(&Seeded::Llama.draft(), &json!({}), outside).unwrap_err().to_string();
    assert!(message.contains("no rank 1"));
}

#[test]
fn every_rank_refuses_a_checkpoint_that_lacks_one_ranks_scale() {
    let (dir, mut draft) = (tempfile::tempdir().unwrap(), Seeded::Qwen3MoeFp8.draft());
    let name = "model.layers.1.mlp.experts.11.up_proj.weight_scale_inv";
    draft.tensors.remove(name);
    draft.write(dir.path()).unwrap();
    for shard in group(2, Data) {
        assert!(Checkpoint::open(dir.path(), shard).err().unwrap().to_string().contains(name));
    }
}

#[test]
fn an_fp8_block_is_not_cut_even_if_the_config_omits_the_quantisation() {
    let (dir, mut draft) = (tempfile::tempdir().unwrap(), Seeded::Qwen3Fp8.draft());
    draft.config["quantization_config"] = Value::Null;
    draft.write(dir.path()).unwrap();
    let refusal = Checkpoint::open(dir.path(), Shard { rank: 1, ranks: 2, parallelism: Tensor });
    assert!(refusal.err().unwrap().to_string().contains("FP8 block of `model.layers.0.mlp.gate"));
}

#[test]
fn a_token_costs_as_many_keys_as_its_linear_layers_have_operations() {
    let keys =
        |model: Seeded, shard| view(&model.draft(), &json!({}), shard).unwrap().keys_per_token();
    assert_eq!(keys(Seeded::Llama, Shard::ALONE), 2 * 192 * (320 + 192 + 3 * 320) / (4 * 192));
    let granite = 2 * 256 * (512 + 256 + 4 * 3 * 64) / (4 * 256);
    for shard in group(2, Data).chain(group(2, Tensor)) {
        assert_eq!(keys(Seeded::GraniteMoe, shard), granite);
    }
}

/// Waits for the one peer in every call.
struct Barrier(Arc<dyn Peers>);

impl Endpoint<()> for Barrier {
    fn dispatch(&mut self, _: &mut ()) -> Result<()> {
        self.0.exchange(vec![Bytes::new(); 2]).map(drop)
    }

    fn combine(&mut self, device: &mut ()) -> Result<()> {
        self.dispatch(device)
    }

    fn all_reduce(&mut self, device: &mut ()) -> Result<()> {
        self.dispatch(device)
    }
}

#[test]
fn dropping_an_exchange_frees_the_waiting_rank_and_combining_one_does_not_end_the_epoch() {
    let (peers, (release, released)) = (peers(2), mpsc::channel());
    peers[1].on_abort(Box::new(move || release.send(()).unwrap()));
    let [mut failing, mut waiting] = [0, 1].map(|rank| {
        Link::new(Box::new(Barrier(peers[rank].clone())), peers[rank].clone(), rank as u32)
    });
    let round = |link: &mut Link<()>| link.dispatch(&mut (), 1)?.combine(&mut ());
    let waiter = std::thread::spawn(move || [(); 2].map(|()| round(&mut waiting)));
    round(&mut failing).unwrap();
    drop(failing.dispatch(&mut (), 1).unwrap());
    assert!(matches!(waiter.join().unwrap(), [Ok(()), Err(Error::Aborted)]));
    released.recv().unwrap();
}
