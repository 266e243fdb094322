//! The work that a grammar can cause, done for no result, so that a process with limits can find
//! out whether it is affordable. The library's own limits miss much: a schema of 2 KB can double in
//! size at each level before they are looked at.

use std::sync::Arc;
use std::thread::Builder;

use llguidance::Logger;
use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::derivre::ExprRef;
use llguidance::derivre::raw::{DerivCache, ExprSet};
use llguidance::earley::Parser;
use llguidance::toktrie::ApproximateTokEnv;

use crate::stack_bytes;

/// Calls `limit` with the size of the stack that it maps, and then compiles `lark` for no
/// vocabulary. A grammar that is wrong ends the work early, and is left for the real compiler to name.
pub fn rehearse(lark: String, limit: impl FnOnce(usize)) -> std::io::Result<()> {
    let stack = stack_bytes(&lark);
    limit(stack);
    drop(Builder::new().stack_size(stack).spawn(|| compile(lark))?.join());
    Ok(())
}

fn compile(lark: String) {
    let (grammar, limits) = (TopLevelGrammar::from_lark(lark), ParserLimits::default());
    let (grammar, mut log) = (GrammarInit::Serialized(grammar), Logger::new(0, 0));
    let Ok(grammar) = grammar.to_cgrammar(None, &mut log, limits.clone(), Vec::new()) else {
        return;
    };
    enter_optional_parts(grammar.lexer_spec().regex_builder.exprset().clone());
    drop(Parser::new(ApproximateTokEnv::single_byte_env(), grammar, limits, Arc::default()));
}

/// A run of optional parts costs its square, in one step that has no limit, once an output reaches it.
fn enter_optional_parts(mut regexes: ExprSet) {
    let mut derivatives = DerivCache::new();
    for regex in (1..regexes.len() as u32).map(ExprRef::new) {
        if regexes.get(regex).args().first().is_some_and(|&head| regexes.is_nullable(head)) {
            for byte in 0..=u8::MAX {
                derivatives.derivative(&mut regexes, regex, byte);
            }
        }
    }
}
