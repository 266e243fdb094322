//! Grammars over a checkpoint's tokens, by llguidance. The gateway checks a request's grammar with
//! the same code by which a worker follows it. Every call may take milliseconds. An error in
//! compiling may quote the grammar; a [`Matcher`]'s never quotes it or the output.

mod trial;

use std::path::Path;
use std::sync::{Arc, Mutex, Weak};
use std::thread::{Builder, scope};

use baton_model::read_json;
use dashmap::DashMap;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{ParserFactory, token_bytes_from_tokenizer_json};
pub use trial::rehearse;

const TOO_COMPLEX: &str = "it is too complex to follow, or no token fits it";
const UNPOISONED: &str = "the compiler panics on a thread of its own";

/// Filled by the first of those who want one grammar at the same time.
type Compiled = Mutex<Option<Result<llguidance::Matcher, String>>>;

/// Compiles grammars for one vocabulary.
pub struct Grammars {
    factory: ParserFactory,
    vocab: usize,
    compiling: DashMap<String, Weak<Compiled>>,
}

/// A grammar, and how far an output has come in it.
pub struct Matcher {
    matcher: llguidance::Matcher,
    vocab: usize,
}

impl Grammars {
    /// Reads the folder's `tokenizer.json`, for a model that has `vocab` logits.
    pub fn load(folder: &Path, vocab: usize) -> Result<Self, String> {
        let tokenizer = read_json(&folder.join("tokenizer.json")).map_err(explain)?;
        let unfit = |cause| format!("this model's tokenizer does not support grammars: {cause}");
        let mut tokens = token_bytes_from_tokenizer_json(&tokenizer).map_err(unfit)?;
        tokens.resize(vocab, Vec::new());
        // Each request has its own stop tokens, so the library is given one that no model draws.
        tokens.push([&[TokTrie::SPECIAL_TOKEN_MARKER], &b"<end of grammar>"[..]].concat());
        let trie = TokTrie::from(&TokRxInfo::new(tokens.len() as u32, vocab as u32), &tokens);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(unfit)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self { factory, vocab, compiling: DashMap::new() })
    }

    /// Refuses a grammar that is malformed, too large, or that no output can begin.
    pub fn check(&self, lark: &str) -> Result<(), String> {
        self.matcher(lark)?.peek().map(drop)
    }

    /// A matcher that has taken no token. Callers at the same time, as for the choices of one
    /// request, share the work.
    pub fn matcher(&self, lark: &str) -> Result<Matcher, String> {
        let compiled = self.share(lark);
        let mut compiled = compiled.lock().expect(UNPOISONED);
        let matcher = compiled.get_or_insert_with(|| self.compile(lark)).as_ref()?.deep_clone();
        Ok(Matcher { matcher, vocab: self.vocab })
    }

    fn share(&self, lark: &str) -> Arc<Compiled> {
        self.compiling.retain(|_, compiled| compiled.strong_count() > 0);
        let mut entry = self.compiling.entry(lark.into()).or_default();
        let compiled = entry.upgrade().unwrap_or_default();
        *entry = Arc::downgrade(&compiled);
        compiled
    }

    fn compile(&self, lark: &str) -> Result<llguidance::Matcher, String> {
        let compile = || self.factory.create_parser(TopLevelGrammar::from_lark(lark.into()));
        let thread = Builder::new().stack_size(stack_bytes(lark));
        let parser = scope(|scope| {
            let compiled = thread.spawn_scoped(scope, compile).map_err(explain)?.join();
            compiled.or(Err(TOO_COMPLEX))?.map_err(explain)
        });
        // The library catches its own panics, and tells of each with a backtrace.
        let plain =
            |cause: String| if cause.starts_with("panic") { TOO_COMPLEX.into() } else { cause };
        Ok(llguidance::Matcher::new(Ok(parser.map_err(plain)?)))
    }
}

/// The compiler recurses along chains of rules, references and properties, so its stack must grow
/// with the grammar: an overflow would abort the process. Only what is touched takes memory.
fn stack_bytes(lark: &str) -> usize {
    (8 << 20) + lark.len() * 2048
}

/// What may follow an output.
#[derive(Clone)]
pub struct Next {
    /// A set of tokens, as in [`Steering`](baton_model::Steering).
    pub allowed: Vec<u32>,
    /// Whether the output may end here.
    pub may_end: bool,
}

impl Matcher {
    /// Takes the output's next tokens, each of which was allowed.
    pub fn take(&mut self, tokens: &[u32]) -> Result<(), String> {
        tokens
            .iter()
            .try_for_each(|&token| self.matcher.consume_token(token))
            .or(Err(TOO_COMPLEX.into()))
    }

    /// Works out what may follow. Some token may, or else the end.
    pub fn peek(&mut self) -> Result<Next, String> {
        let mut mask = self.matcher.compute_mask_or_eos().or(Err(TOO_COMPLEX))?;
        let may_end = mask.is_allowed(self.vocab as u32);
        mask.disallow_token(self.vocab as u32);
        Ok(Next { allowed: mask.as_slice()[..self.vocab.div_ceil(32)].into(), may_end })
    }
}

fn explain(cause: impl ToString) -> String {
    cause.to_string()
}

#[cfg(test)]
mod tests {
    use baton_model::seeded::{Seeded, VOCAB};

    use super::*;

    /// A head may have more rows than the tokenizer has tokens.
    const PADDED: usize = VOCAB + 29;

    fn grammars() -> Grammars {
        let folder = tempfile::tempdir().unwrap();
        Seeded::Llama.write(folder.path()).unwrap();
        Grammars::load(folder.path(), PADDED).unwrap()
    }

    fn allowed(next: &Next) -> Vec<usize> {
        (0..32 * next.allowed.len())
            .filter(|id| next.allowed[id / 32] >> (id % 32) & 1 == 1)
            .collect()
    }

    #[test]
    fn a_schema_allows_just_what_leads_to_a_document_of_it() {
        let schema =
            r#"start: %json {"enum": [[1], [2, 3]], "x-guidance": {"whitespace_flexible": false}}"#;
        let (mut matcher, id) =
            (grammars().matcher(schema).unwrap(), |byte: u8| 3 + usize::from(byte));
        matcher.take(&[id(b'[') as u32]).unwrap();
        let next = matcher.peek().unwrap();
        assert_eq!((allowed(&next), next.may_end), (vec![id(b'1'), id(b'2')], false));
        matcher.take(&b"1]".map(|byte| id(byte) as u32)).unwrap();
        let next = matcher.peek().unwrap();
        assert_eq!((allowed(&next), next.may_end), (vec![], true));
    }

    #[test]
    fn any_text_has_no_special_token_and_no_padding() {
        let next = grammars().matcher("start: /(?s:.*)/").unwrap().peek().unwrap();
        assert_eq!(next.allowed.len(), PADDED / 32);
        assert!(next.may_end && allowed(&next).iter().all(|id| (3..VOCAB).contains(id)));
    }

    #[test]
    fn long_chains_of_rules_terminals_and_references_overflow_no_stack() {
        const LINKS: usize = 8000;
        let chain = |link: fn(usize) -> String| (0..LINKS).map(link).collect::<String>();
        let rules = chain(|at| format!("r{at}:r{}\n", at + 1));
        let terminals = chain(|at| format!("T{at}:T{}\n", at + 1));
        let schemas = chain(|at| format!(r##""{at}":{{"$ref":"#/$defs/{}"}},"##, at + 1));
        let grammars = grammars();
        for lark in [
            format!("start:r0\n{rules}r{LINKS}:/a/"),
            format!("start:T0\n{terminals}T{LINKS}:/a/"),
            format!(r##"start:%json{{"$ref":"#/$defs/0","$defs":{{{schemas}"{LINKS}":{{}}}}}}"##),
        ] {
            grammars.check(&lark).unwrap();
        }
    }

    #[test]
    fn matchers_made_at_the_same_time_are_compiled_once_and_move_apart() {
        let (grammars, lark) = (grammars(), r#"start: "ab""#);
        let waiting = grammars.share(lark);
        let mut first = grammars.matcher(lark).unwrap();
        assert!(waiting.lock().unwrap().is_some());
        first.take(&[3 + u32::from(b'a')]).unwrap();
        let mut second = grammars.matcher(lark).unwrap();
        assert_ne!(allowed(&first.peek().unwrap()), allowed(&second.peek().unwrap()));
    }

    #[test]
    fn a_bad_grammar_is_refused_with_its_cause() {
        let grammars = grammars();
        for (lark, cause) in [
            ("start: nothing", "nothing"),
            ("start: /(/", "regex"),
            (&format!("start: {}", r#""a"{5,} "#.repeat(40_000)), "too complex"),
            (r#"start: %json {"$ref": "other.json"}"#, "other.json"),
            (r#"start: %json {"type": "integer", "minimum": 2, "maximum": 1}"#, "minimum"),
        ] {
            let error = grammars.check(lark).unwrap_err();
            assert!(error.contains(cause), "`{error}` lacks `{cause}`");
        }
    }
}
