//! Between the model's types and their twins on the wire, which have the same fields.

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

twins!(Limits: rows, pages, context, step_tokens, step_reads);
twins!(Shape: sequences, tokens);
twins!(Sampling: temperature, top_k, top_p, seed);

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
        let model::Profile { device, page_tokens, page_bytes, memory, preferred, .. } = profile;
        Self { device, page_tokens, page_bytes, memory, preferred: Some(preferred.into()) }
    }
}
