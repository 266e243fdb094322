//! What a reply tells of its own prompt: the echo and the scores.

use baton_model::Picked;

use super::DELTA_TOKENS;
use crate::delta::{Delta, Score};
use crate::request::Tokenized;
use crate::text::{Tokenizer, Utf8};

/// At least one delta. `picks` are for each token but the first.
pub fn deltas(
    tokenizer: &Tokenizer,
    Tokenized { ids, text }: Tokenized,
    echo: bool,
    picks: Option<Vec<Picked>>,
) -> Vec<Delta> {
    let (mut utf8, mut decoded) = (Utf8::default(), String::new());
    let (mut offsets, mut offset) = (Vec::with_capacity(ids.len()), 0);
    for &id in &ids {
        offsets.push(offset);
        let start = decoded.len();
        utf8.push(tokenizer.bytes(id), &mut decoded);
        offset += decoded[start..].chars().count();
    }
    utf8.finish(&mut decoded);
    // The echo of text is the text as sent, without what the tokenizer put before it.
    let start = text.as_ref().and_then(|text| decoded.rfind(text)).unwrap_or(0);
    let added = decoded[..start].chars().count();
    let echo = if echo { text.unwrap_or(decoded) } else { String::new() };

    let mut deltas = vec![Delta { echo, ..Delta::default() }];
    let first = picks.is_some().then(|| Picked { token: ids[0], logprob: None, top: Vec::new() });
    let picks = first.into_iter().chain(picks.unwrap_or_default());
    for (at, (Picked { token, logprob, top }, offset)) in picks.zip(offsets).enumerate() {
        deltas.resize_with(at / DELTA_TOKENS + 1, Delta::default);
        let score = Score { id: token, logprob, top, offset: offset.saturating_sub(added) };
        deltas[at / DELTA_TOKENS].prompt_scores.push(score);
    }
    deltas
}
