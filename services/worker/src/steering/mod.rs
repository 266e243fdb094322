//! From a request's rules to the steering of each of its draws. All of it follows from the prompt
//! and the tokens so far, so it is the same on whichever worker the request goes on.

mod grammar;
mod penalties;
#[cfg(test)]
mod tests;

use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use baton_model::{Rules, Steering};
use baton_proto::v1::cluster::Submit;
use baton_scheduler::Guide;
use tokio::sync::Notify;

use self::grammar::{Follower, Library};
use self::penalties::Penalties;

/// Makes a rank's guides.
pub struct Guides {
    library: Arc<Library>,
    vocab: usize,
}

impl Guides {
    /// For the checkpoint in `folder`, which has `vocab` logits.
    pub fn new((folder, vocab): (&Path, usize)) -> Self {
        Self { library: Arc::new(Library::new(folder, vocab)), vocab }
    }

    /// Rings when a guide that was not ready may be.
    pub fn bell(&self) -> &Notify {
        &self.library.bell
    }

    /// Takes a request's rules, if it has any.
    pub fn guide(&self, submit: &mut Submit) -> Option<Arc<dyn Guide>> {
        let rules = Rules::from(*submit.rules.take()?);
        let (prompt, output) =
            submit.prompt.split_at(submit.prompt.len().saturating_sub(submit.generated as usize));
        let mut penalties = Penalties::new(&rules, prompt, self.vocab);
        output.iter().for_each(|&token| penalties.take(token));
        Some(Arc::new(Ruled {
            penalties: Mutex::new(penalties),
            follower: rules
                .grammar
                .map(|lark| Follower::start(&self.library, lark, prompt.len(), output)),
            min_tokens: rules.min_tokens,
            stop_tokens: submit.stop_tokens.clone(),
            vocab: self.vocab,
        }))
    }
}

struct Ruled {
    penalties: Mutex<Penalties>,
    follower: Option<Arc<Follower>>,
    min_tokens: u32,
    stop_tokens: Vec<u32>,
    vocab: usize,
}

impl Guide for Ruled {
    fn is_ready(&self, length: u32) -> bool {
        self.follower.as_ref().is_none_or(|follower| follower.is_ready(length))
    }

    fn take(&self, token: u32) {
        lock(&self.penalties).take(token);
        self.follower.iter().for_each(|follower| follower.take(token));
    }

    fn steering(&self) -> Result<Steering, String> {
        let penalties = lock(&self.penalties);
        let early = penalties.output < self.min_tokens;
        let (mut allowed, may_end) = match &self.follower {
            Some(follower) => follower.next().map(|next| (next.allowed, next.may_end))?,
            None if early => (vec![u32::MAX; words(self.vocab)], true),
            None => return Ok(penalties.steering.clone()),
        };
        self.stop_tokens.iter().for_each(|&token| set(&mut allowed, token, false));
        let cornered = allowed.iter().all(|&word| word == 0);
        if cornered && !may_end {
            return Err("it needs a token that would stop the request".into());
        } else if may_end && (cornered || !early) {
            self.stop_tokens.iter().for_each(|&token| set(&mut allowed, token, true));
        }
        Ok(Steering { allowed, ..penalties.steering.clone() })
    }
}

/// Shows none of the user's text.
impl fmt::Debug for Ruled {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("Ruled").finish_non_exhaustive()
    }
}

/// The length of a set of tokens.
fn words(vocab: usize) -> usize {
    vocab.div_ceil(u32::BITS as usize)
}

/// Puts a token into a set or takes it out. A set with no words stays so.
fn set(words: &mut [u32], token: u32, present: bool) {
    if let Some(word) = words.get_mut((token / u32::BITS) as usize) {
        let bit = 1 << (token % u32::BITS);
        *word = if present { *word | bit } else { *word & !bit };
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no guide panics")
}
