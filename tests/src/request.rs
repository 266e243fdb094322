//! Requests and replies in one form for both protocols. A request is an OpenAI body, in which
//! `logprobs` is a count on either route.

use serde_json::Value;

/// A way to send a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Via {
    /// `baton.v1.Inference`, which always streams.
    Grpc,
    /// The OpenAI routes, with one plain reply.
    Http,
    /// The OpenAI routes, streamed.
    HttpStream,
}

impl Via {
    /// Every way.
    pub const ALL: [Self; 3] = [Self::Grpc, Self::Http, Self::HttpStream];
}

/// A whole reply, with its stream joined: its first choice, the others, and its usage.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reply {
    /// With `echo`, the prompt comes first.
    pub text: String,
    /// What came before the text of a chat.
    pub reasoning: String,
    /// The name and the arguments of each call to a tool.
    pub calls: Vec<[String; 2]>,
    /// The generated tokens.
    pub ids: Vec<u32>,
    /// With `echo`, those of the prompt after its first token come first.
    pub scores: Vec<Score>,
    /// `stop`, `length` or `tool_calls`.
    pub finish: String,
    /// The choices after the first, which have no usage.
    pub others: Vec<Self>,
    /// From the usage.
    pub prompt_tokens: u32,
    /// From the usage.
    pub completion_tokens: u32,
    /// From the usage.
    pub cached_tokens: u32,
}

/// The log-probabilities at one position.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Score {
    /// Of the token that is there.
    pub logprob: f32,
    /// Of the likeliest token.
    pub best: f32,
}

/// A request that failed.
#[derive(Debug)]
pub struct Refused {
    /// The HTTP status, or the name of the gRPC code.
    pub status: String,
    /// What the server said.
    pub message: String,
}

impl Reply {
    /// Every choice, in order.
    pub fn choices(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(&self.others)
    }

    /// The choice to which a chunk adds, which must not have finished.
    pub(crate) fn open(&mut self, index: usize) -> &mut Self {
        self.others.resize(self.others.len().max(index), Self::default());
        let choice = if index == 0 { self } else { &mut self.others[index - 1] };
        assert_eq!(choice.finish, "", "a choice went on after its finish reason");
        choice
    }

    /// Takes in a piece of a call, of which only the first has a name.
    pub(crate) fn call(&mut self, name: &str, arguments: &str) {
        self.calls.extend((!name.is_empty()).then(|| [name.into(), String::new()]));
        self.calls.last_mut().unwrap()[1].push_str(arguments);
    }

    /// Checks that two sets of runs agree to the last bit, in all but what came from the cache.
    #[track_caller]
    pub fn assert_same(got: &[Self], alone: &[Self], what: &str) {
        assert_eq!(got.len(), alone.len());
        for (index, (got, alone)) in got.iter().zip(alone).enumerate() {
            let got = Self { cached_tokens: alone.cached_tokens, ..got.clone() };
            assert_eq!(&got, alone, "request {index} differs {what}");
        }
    }
}

/// `body` with the fields of `more` added or replaced.
pub fn with(body: &Value, more: Value) -> Value {
    let mut body = body.clone();
    for (key, value) in more.as_object().unwrap() {
        body[key] = value.clone();
    }
    body
}

/// Ordinary tokens of every model that the tests serve.
pub fn random_ids(seed: u64, length: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..length).map(|_| random.u32(20..500)).collect()
}
