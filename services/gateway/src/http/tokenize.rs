//! The bodies of `/tokenize` and `/detokenize`, and their replies, in vLLM's shapes.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::body::{Body, Route, read};
use super::reply::to_json;
use crate::error::{Error, Result};
use crate::model::Model;

#[derive(Serialize)]
struct Tokens<'a> {
    count: usize,
    max_model_len: Option<u32>,
    tokens: &'a [u32],
    token_strs: Option<Vec<String>>,
}

#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
struct Ids {
    model: Option<String>,
    tokens: Vec<u32>,
}

/// Takes the body of either completion route, and gives the ids that it would run.
pub fn tokenize(model: &Model, json: &[u8], max_model_len: Option<u32>) -> Result<Vec<u8>> {
    let body: Body = read(json)?;
    let route = if body.messages.is_some() { Route::Chat } else { Route::Completions };
    let spelled = body.return_token_strs.unwrap_or_default();
    let (request, _) = body.into_request(route)?;
    model.check_name(&request.model)?;
    let [prompt] = &request.prompts[..] else {
        return Err(Error::invalid("prompt", "must be one prompt"));
    };
    let tokens = &prompt.tokenize(model, request.add_special_tokens)?.ids;
    let token_strs =
        spelled.then(|| tokens.iter().map(|&id| model.tokenizer.spelling(id)).collect());
    Ok(to_json(&Tokens { count: tokens.len(), max_model_len, tokens, token_strs }))
}

pub fn detokenize(model: &Model, json: &[u8]) -> Result<Vec<u8>> {
    let Ids { model: name, tokens } = read(json)?;
    model.check_name(&name.unwrap_or_default())?;
    Ok(to_json(&json!({ "prompt": model.detokenize("tokens", &tokens)? })))
}
