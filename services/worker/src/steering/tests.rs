//! Rules over the twelve tokens of `tests/fixtures/letters`: a to i, ab, cd and `</s>`.

use super::*;

pub const LETTERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/letters");
const END: u32 = 11;

fn guide(rules: Rules, prompt: &[u32], generated: u32) -> Arc<dyn Guide> {
    let (rules, prompt) = (Some(Box::new(rules.into())), prompt.into());
    let mut submit =
        Submit { rules, prompt, generated, stop_tokens: vec![END], ..Submit::default() };
    Guides::new((Path::new(LETTERS), 12)).guide(&mut submit).unwrap()
}

fn steered(guide: &dyn Guide, mut logits: [f32; 12]) -> [f32; 12] {
    guide.steering().unwrap().apply(&mut logits);
    logits
}

fn allowed(guide: &dyn Guide) -> Vec<u32> {
    (0..).zip(steered(guide, [0.0; 12])).filter(|(_, x)| x.is_finite()).map(|(id, _)| id).collect()
}

fn grammar(lark: &str) -> Rules {
    Rules { grammar: Some(lark.into()), ..Rules::default() }
}

#[test]
fn only_repetition_counts_the_prompt_whether_the_output_is_taken_or_replayed() {
    let rules = Rules {
        presence_penalty: 0.5,
        frequency_penalty: 0.25,
        repetition_penalty: 2.0,
        logit_bias: vec![(3, 10.0), (4, -1.0)],
        ..Rules::default()
    };
    let tokens = [0, 1, 2, 3, 2];
    for known in 2..=5 {
        let guide = guide(rules.clone(), &tokens[..known], known as u32 - 2);
        tokens[known..].iter().for_each(|&token| guide.take(token));
        let logits = steered(&*guide, std::array::from_fn(|id| if id == 1 { -4.0 } else { 4.0 }));
        assert_eq!(logits[..6], [2.0, -8.0, 1.0, 11.25, 3.0, 4.0]);
    }
}

#[test]
fn a_stop_token_is_withheld_until_there_are_enough_tokens() {
    let guide = guide(Rules { min_tokens: 2, ..Rules::default() }, &[0, 0, 0], 1);
    assert_eq!(allowed(&*guide), Vec::from_iter(0..END));
    guide.take(0);
    assert_eq!(allowed(&*guide).len(), 12);
}

#[test]
fn a_grammar_sees_only_the_output_and_allows_a_stop_just_where_it_may_end() {
    let guide = guide(grammar("start: /ab(cd)?/"), &[8, 8, 0], 1);
    for (expected, token) in [(&[1][..], 1), (&[2, 10, END], 10)] {
        assert_eq!(allowed(&*guide), expected);
        assert_eq!(allowed(&*guide), expected, "a step that was lost cannot be steered again");
        guide.take(token);
    }
    assert_eq!(allowed(&*guide), [END]);
}

#[test]
fn a_grammar_goes_on_for_min_tokens_as_far_as_it_can() {
    let guide = guide(Rules { min_tokens: 9, ..grammar("start: /ae?/") }, &[8, 0], 1);
    assert_eq!(allowed(&*guide), [4]);
    guide.take(4);
    assert_eq!(allowed(&*guide), [END]);
}

#[test]
fn a_grammar_that_cannot_go_on_says_why_without_quoting_it() {
    for (lark, cause) in [
        ("start: secret", "not compile"),
        ("start: /zsecret/", "no token fits"),
        ("start: <[11]> \"a\"", "would stop"),
    ] {
        let error = guide(grammar(lark), &[8], 0).steering().unwrap_err();
        assert!(error.contains(cause) && !error.contains("secret"), "{error}");
    }
}
