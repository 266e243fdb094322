//! Between the model's types and their twins on the wire.

use std::ops::Range;

use crate::v1::cluster;
use baton_model as model;

macro_rules! twins {
    ($name:ident: $($field:ident),+) => {
        impl From<model::$name> for cluster::$name {
            fn from(value: model::$name) -> Self {
                Self { $($field: value.$field),+ }
            }
        }

        impl From<cluster::$name> for model::$name {
            fn from(value: cluster::$name) -> Self {
                Self { $($field: value.$field),+ }
            }
        }
    };
}

twins!(Limits: rows, pages, context, step_tokens, step_reads, snapshots);
twins!(Shape: sequences, tokens);
twins!(Sampling: temperature, top_k, top_p, min_p, seed);

impl From<model::Picked> for cluster::Picked {
    fn from(picked: model::Picked) -> Self {
        let (top_tokens, top_logprobs) = picked.top.into_iter().unzip();
        Self { token: picked.token, logprob: picked.logprob, top_tokens, top_logprobs }
    }
}

impl From<cluster::Picked> for model::Picked {
    fn from(picked: cluster::Picked) -> Self {
        let top = picked.top_tokens.into_iter().zip(picked.top_logprobs).collect();
        Self { token: picked.token, logprob: picked.logprob, top }
    }
}

impl From<model::Profile> for cluster::Profile {
    fn from(profile: model::Profile) -> Self {
        Self {
            device: profile.device,
            page_tokens: profile.page_tokens,
            page_bytes: profile.page_bytes,
            state_bytes: profile.state_bytes,
            memory: profile.memory,
            preferred: Some(profile.preferred.into()),
            strategies: profile.strategies.iter().map(ToString::to_string).collect(),
            max_context: profile.max_context,
        }
    }
}

impl From<Range<usize>> for cluster::Heads {
    fn from(heads: Range<usize>) -> Self {
        Self { start: heads.start as u32, end: heads.end as u32 }
    }
}

impl From<cluster::Heads> for Range<usize> {
    fn from(heads: cluster::Heads) -> Self {
        heads.start as usize..heads.end as usize
    }
}

impl From<&model::Chunk> for cluster::Chunk {
    fn from(chunk: &model::Chunk) -> Self {
        let tokens = match &chunk.input {
            model::Input::Tokens(tokens) => tokens.clone(),
            model::Input::Sampled => Vec::new(),
        };
        let new_pages = chunk.new_pages.iter().map(|page| page.0).collect();
        let reads = chunk.reads.iter().map(|&read| read.into()).collect();
        let model::Snapshots { restore, save } = chunk.snapshots;
        Self {
            row: chunk.row.0,
            cached: chunk.cached,
            tokens,
            new_pages,
            reads,
            restore: restore.map(|snapshot| snapshot.0),
            save: save.map(|save| save.to.0),
            saved_tokens: save.map_or(0, |save| save.tokens),
        }
    }
}

impl From<cluster::Chunk> for model::Chunk {
    fn from(chunk: cluster::Chunk) -> Self {
        let input = match chunk.tokens.is_empty() {
            true => model::Input::Sampled,
            false => model::Input::Tokens(chunk.tokens),
        };
        let new_pages = chunk.new_pages.into_iter().map(model::Page).collect();
        let reads = chunk.reads.into_iter().map(Into::into).collect();
        let save = |to| model::Save { tokens: chunk.saved_tokens, to: model::Snapshot(to) };
        let snapshots = model::Snapshots {
            restore: chunk.restore.map(model::Snapshot),
            save: chunk.save.map(save),
        };
        Self {
            row: model::Row(chunk.row),
            cached: chunk.cached,
            input,
            new_pages,
            reads,
            snapshots,
        }
    }
}

impl From<model::Read> for cluster::Read {
    fn from(read: model::Read) -> Self {
        let (sampling, given) = match read.pick {
            model::Pick::Sample(sampling) => (Some(sampling.into()), 0),
            model::Pick::Given(token) => (None, token),
        };
        Self { offset: read.offset, sampling, given, logprobs: read.logprobs.map(Into::into) }
    }
}

impl From<cluster::Read> for model::Read {
    fn from(read: cluster::Read) -> Self {
        let sample = |sampling: cluster::Sampling| model::Pick::Sample(sampling.into());
        let pick = read.sampling.map_or(model::Pick::Given(read.given), sample);
        Self { offset: read.offset, pick, logprobs: read.logprobs.map(|count| count as u8) }
    }
}

impl From<model::Rules> for cluster::Rules {
    fn from(rules: model::Rules) -> Self {
        let (biased_tokens, biases) = rules.logit_bias.into_iter().unzip();
        Self {
            presence_penalty: rules.presence_penalty,
            frequency_penalty: rules.frequency_penalty,
            repetition_penalty: rules.repetition_penalty,
            biased_tokens,
            biases,
            min_tokens: rules.min_tokens,
            grammar: rules.grammar.as_deref().map(Into::into),
        }
    }
}

impl From<cluster::Rules> for model::Rules {
    fn from(rules: cluster::Rules) -> Self {
        Self {
            presence_penalty: rules.presence_penalty,
            frequency_penalty: rules.frequency_penalty,
            repetition_penalty: rules.repetition_penalty,
            logit_bias: rules.biased_tokens.into_iter().zip(rules.biases).collect(),
            min_tokens: rules.min_tokens,
            grammar: rules.grammar.map(Into::into),
        }
    }
}

impl From<&model::Steering> for cluster::Steering {
    fn from(steering: &model::Steering) -> Self {
        let model::Steering { read, repeated, repetition, offsets, allowed } = steering.clone();
        let (offset_tokens, offsets) = offsets.into_iter().unzip();
        Self { read, repeated, repetition, offset_tokens, offsets, allowed }
    }
}

impl From<cluster::Steering> for model::Steering {
    fn from(steering: cluster::Steering) -> Self {
        let cluster::Steering { read, repeated, repetition, offset_tokens, offsets, allowed } =
            steering;
        let offsets = offset_tokens.into_iter().zip(offsets).collect();
        Self { read, repeated, repetition, offsets, allowed }
    }
}
