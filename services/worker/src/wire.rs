//! Between the scheduler's requests and outputs and their forms on the wire.

use baton_model::{MAX_TOP_LOGPROBS, Page, Sampling};
use baton_proto::v1::cluster::{self, Submit, output::Kind};
use baton_scheduler::{Ending, Output, Request, RequestId};

/// Leaves out its rules.
pub fn request(submit: Submit) -> Request {
    let alternatives = |count: u32| count.min(MAX_TOP_LOGPROBS.into()) as u8;
    Request {
        id: submit.id,
        guide: None,
        priority: submit.priority,
        cache_salt: submit.cache_salt,
        prompt: submit.prompt,
        max_tokens: submit.max_tokens,
        sampling: submit.sampling.map_or(Sampling::GREEDY, Into::into),
        stop_tokens: submit.stop_tokens,
        logprobs: submit.logprobs.map(alternatives),
        prompt_logprobs: submit.prompt_logprobs.map(alternatives),
        hand_off: submit.hand_off,
    }
}

pub fn output((request, output): (RequestId, Output)) -> cluster::Output {
    let numbers = |pages: Vec<Page>| pages.into_iter().map(|page| page.0).collect();
    let kind = match output {
        Output::Started { cached_tokens } => Kind::Started(cached_tokens),
        Output::Score(picked) => Kind::Score(picked.into()),
        Output::Token(picked) => Kind::Token(picked.into()),
        Output::Offered { lease, pages, whole, state } => {
            let state = state.map(|(row, tokens)| cluster::State { row: row.0, tokens });
            Kind::Offered(cluster::Offered { lease, pages: numbers(pages), whole, state })
        }
        Output::Adopted { pages, present, row } => {
            Kind::Adopted(cluster::Adopted { pages: numbers(pages), present, row: row.0 })
        }
        Output::Saturated { releases } => Kind::Saturated(releases),
        Output::Ended(Ending::Stop) => Kind::Ended(cluster::Ending::Stop.into()),
        Output::Ended(Ending::Length) => Kind::Ended(cluster::Ending::Length.into()),
        Output::Ended(Ending::Cancelled) => Kind::Ended(cluster::Ending::Cancelled.into()),
        Output::Ended(Ending::Stuck(cause)) => Kind::Stuck(cause),
    };
    cluster::Output { request, kind: Some(kind) }
}
