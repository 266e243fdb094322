//! Greedy outputs of two real models, recorded with transformers in float32, and the rule by which
//! a 16-bit engine is held to them.

use baton_proto::v1::TokenizeRequest;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{Cluster, Reply, Via, generate_request, with};

/// Another token may be chosen only where the recorded one won by less than this.
const CLOSE_MARGIN: f32 = 0.05;
/// The bound on the mean distance of log-probabilities from those recorded.
const MEAN_ERROR: f32 = 0.03;

/// How Granite's calls begin. A reply has them apart from its text.
const TOOL_CALL: &str = "<tool_call>";

/// One model's recording.
#[derive(Deserialize)]
pub struct Golden {
    /// Its name on the hub.
    pub model: String,
    max_tokens: usize,
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    name: String,
    request: Value,
    prompt_text: String,
    prompt_ids: Vec<u32>,
    token_ids: Vec<u32>,
    text: String,
    logprobs: Vec<f32>,
    margins: Vec<f32>,
    finish_reason: String,
}

impl Golden {
    /// SmolLM2 135M, a `llama`.
    pub fn smollm2() -> Self {
        serde_json::from_str(include_str!("../fixtures/golden/smollm2.json")).unwrap()
    }

    /// Granite 3.1 1B-A400M, a `granitemoe`.
    pub fn granite() -> Self {
        serde_json::from_str(include_str!("../fixtures/golden/granite.json")).unwrap()
    }

    /// A request for each case.
    pub fn requests(&self) -> Vec<Value> {
        self.cases.iter().map(|case| self.request(&case.request, 0)).collect()
    }

    /// Checks that each prompt is rendered and tokenized as it was recorded.
    pub fn check_prompts(&self, cluster: &Cluster) {
        for case in &self.cases {
            let prompt = generate_request(&case.request).prompt;
            let request = TokenizeRequest { prompt, ..Default::default() };
            let got = cluster.runtime.block_on(cluster.inference().tokenize(request));
            let got = got.unwrap().into_inner();
            assert_eq!(got.text, case.prompt_text, "{}", case.name);
            assert_eq!(got.token_ids, case.prompt_ids, "{}", case.name);
        }
    }

    /// Checks the replies to [`Self::requests`]. Where one parts from the recording at a close
    /// margin, the recorded tokens so far are sent as a prompt and the comparison goes on.
    pub fn check(&self, cluster: &Cluster, via: Via, replies: &[Reply]) {
        assert_eq!(replies.len(), self.cases.len());
        let cases = self.cases.iter().zip(replies);
        let errors: Vec<_> =
            cases.flat_map(|(case, reply)| self.follow(cluster, via, case, reply)).collect();
        let mean = errors.iter().sum::<f32>() / errors.len() as f32;
        println!("{} by {via:?}: mean error {mean:.4} over {} tokens", self.model, errors.len());
        assert!(mean <= MEAN_ERROR, "the mean log-probability error is {mean}");
    }

    /// The log-probability errors of the tokens that agree.
    fn follow(&self, cluster: &Cluster, via: Via, case: &Case, first: &Reply) -> Vec<f32> {
        let name = &case.name;
        assert_eq!(first.prompt_tokens as usize, case.prompt_ids.len(), "{name}");
        assert_eq!(first.completion_tokens as usize, first.ids.len(), "{name}");
        if first.ids == case.token_ids && case.text.starts_with(TOOL_CALL) {
            let recorded: Value = serde_json::from_str(&case.text[TOOL_CALL.len()..]).unwrap();
            let call = |[name, arguments]: &[String; 2]| json!({ "name": name, "arguments": arguments.parse::<Value>().unwrap() });
            assert_eq!(first.calls.iter().map(call).collect::<Value>(), recorded, "{name}");
            assert_eq!((first.text.as_str(), first.finish.as_str()), ("", "tool_calls"), "{name}");
        } else if first.ids == case.token_ids {
            assert_eq!((&first.text, &first.finish), (&case.text, &case.finish_reason), "{name}");
        }
        let (mut reply, mut at, mut errors) = (first.clone(), 0, Vec::new());
        loop {
            assert_eq!(reply.scores.len(), reply.ids.len(), "{name}");
            let rest = &case.token_ids[at..];
            let same = reply.ids.iter().zip(rest).take_while(|(got, want)| got == want).count();
            let scores = reply.scores[..same].iter().zip(&case.logprobs[at..]);
            errors.extend(scores.map(|(got, want)| (got.logprob - want).abs()));
            if reply.ids == rest {
                return errors;
            }
            at += same;
            assert!(same < reply.ids.len().min(rest.len()), "{name} has the wrong length");
            let margin = case.margins[at];
            assert!(margin < CLOSE_MARGIN, "{name} parts at token {at}, whose margin is {margin}");
            at += 1;
            if at == case.token_ids.len() {
                return errors;
            }
            let prompt = [&case.prompt_ids, &case.token_ids[..at]].concat();
            reply = cluster.ask(via, &self.request(&json!({ "prompt": prompt }), at));
        }
    }

    fn request(&self, prompt: &Value, generated: usize) -> Value {
        let max_tokens = self.max_tokens - generated;
        with(prompt, json!({ "max_tokens": max_tokens, "temperature": 0, "logprobs": 1 }))
    }
}
