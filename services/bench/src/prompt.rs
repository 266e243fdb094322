//! Prompts, made only as they are sent. Within a run, blocks with one id have the same tokens;
//! nothing else repeats, so no run is helped by what an earlier one left in a prefix cache.

use fastrand::Rng;

use crate::options::Form;

/// Lower ids are often special tokens or single bytes.
const FIRST_ID: u32 = 300;

/// Each is one token, with its space, in the usual vocabularies.
const WORDS: [&str; 32] = [
    " time", " year", " way", " day", " world", " life", " hand", " part", " place", " work",
    " week", " case", " point", " group", " number", " fact", " water", " room", " area", " book",
    " word", " side", " kind", " head", " house", " power", " game", " line", " end", " city",
    " name", " light",
];

/// What a prompt is made from.
#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// Shared blocks, then tokens of its own.
    Random { shared: Vec<Block>, fresh: u32 },
    /// A trace's own text.
    Text(String),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Block {
    pub id: u64,
    pub tokens: u32,
}

pub enum Prompt {
    Ids(Vec<u32>),
    Text(String),
}

impl Source {
    /// The length to assume if the server reports none. For a text, that is its words.
    pub fn tokens(&self) -> u32 {
        match self {
            Self::Random { shared, fresh } => shared.iter().map(|b| b.tokens).sum::<u32>() + fresh,
            Self::Text(text) => text.split_whitespace().count() as u32,
        }
    }

    /// `salt` is the run's own.
    pub fn make(&self, form: Form, vocab: u32, salt: u64) -> Prompt {
        let (shared, fresh) = match self {
            Self::Text(text) => return Prompt::Text(text.clone()),
            Self::Random { shared, fresh } => (shared, *fresh),
        };
        let range = match form {
            Form::Ids => FIRST_ID.min(vocab / 2)..vocab,
            Form::Text | Form::Chat => 0..WORDS.len() as u32,
        };
        let parts = shared.iter().map(|block| (Rng::with_seed(salt ^ block.id), block.tokens));
        let mut ids = Vec::with_capacity(self.tokens() as usize);
        for (mut random, tokens) in parts.chain([(Rng::new(), fresh)]) {
            ids.extend((0..tokens).map(|_| random.u32(range.clone())));
        }
        match form {
            Form::Ids => Prompt::Ids(ids),
            Form::Text | Form::Chat => {
                Prompt::Text(ids.into_iter().map(|id| WORDS[id as usize]).collect())
            }
        }
    }
}
