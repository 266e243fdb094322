//! The seeded checkpoints against what transformers computes from them.

use baton_model::seeded::{Recorded, Seeded};

use super::*;

fn recorded(model: Seeded) -> Recorded {
    model.recorded(concat!(env!("CARGO_MANIFEST_DIR"), "/recorded").as_ref()).unwrap()
}

fn assert_close(model: Seeded, got: f32, recorded: f32) {
    assert!((got - recorded).abs() < 2e-4, "{model:?} gives {got}, transformers {recorded}");
}

#[test]
fn every_architecture_scores_a_prompt_as_transformers_does() {
    for model in Seeded::ALL {
        let recorded = recorded(model);
        let picks = score_alone(&model.draft(), &recorded.prompt);
        assert_eq!(picks.len(), recorded.prompt_logprobs.len());
        for (picked, &logprob) in picks.iter().zip(&recorded.prompt_logprobs) {
            assert_close(model, picked.logprob.unwrap(), logprob);
        }
    }
}

#[test]
fn every_architecture_generates_what_transformers_does() {
    for model in Seeded::ALL {
        let (recorded, mut engine) = (recorded(model), engine(&model.draft(), 2));
        let mut sequence = Sequence::new(1, 0..8);
        let mut offset = recorded.prompt.len() as u32 - 1;
        let mut input = Input::Tokens(recorded.prompt);
        for (index, &token) in recorded.token_ids.iter().enumerate() {
            let reads = vec![Read { offset, pick: GREEDY, logprobs: Some(2) }];
            let picked = run(&mut *engine, vec![sequence.chunk(input, reads)]).remove(0);
            assert_eq!((picked.token, picked.top[0].0), (token, token), "{model:?} at {index}");
            assert_close(model, picked.logprob.unwrap(), recorded.logprobs[index]);
            assert_close(model, picked.top[0].1 - picked.top[1].1, recorded.margins[index]);
            (input, offset) = (Input::Sampled, 0);
        }
    }
}

#[test]
fn a_stored_head_is_used_even_if_the_config_ties_it() {
    let (mut draft, text) = (Seeded::Qwen3.draft(), [5, 6, 7, 8]);
    let untied = score_alone(&draft, &text);
    draft.config["tie_word_embeddings"] = true.into();
    assert_eq!(score_alone(&draft, &text), untied);

    draft.tensors.remove("lm_head.weight");
    let tied = score_alone(&draft, &text);
    assert_ne!(tied, untied);
    let embedding = draft.tensors["model.embed_tokens.weight"].clone();
    draft.tensors.insert("lm_head.weight".into(), embedding);
    assert_eq!(score_alone(&draft, &text), tied);
}
