//! The grammars that requests become, followed as a worker follows them.

use std::sync::Arc;

use baton_coordinator::{Event, Finish};
use baton_grammar::Matcher;
use baton_model::Picked;
use serde_json::{Value, json};

use super::checkpoint::*;
use super::transcripts::{begin, joined, read};
use super::turns::{DEEPSEEK_V3, DEEPSEEK_V3_1, GRANITE, LLAMA, QWEN};
use crate::Model;

/// Its template has `signs` in a comment, and prints the last message.
fn model_with(signs: &str) -> Arc<Model> {
    let mut files = files();
    files["chat_template.jinja"] = format!("{{# {signs} #}}{{{{ messages[-1].content }}}}").into();
    load(&files).unwrap().into()
}

fn matcher(model: &Model, body: &Value) -> Matcher {
    let grammar = validate(model, body).unwrap().job.rules.grammar.unwrap();
    model.checker.grammars.as_ref().unwrap().matcher(&grammar).unwrap()
}

#[track_caller]
fn assert_allows(model: &Model, body: Value, good: &[&str], bad: &[&str]) {
    for text in good.iter().chain(bad) {
        let mut matcher = matcher(model, &body);
        let taken = matcher.take(&model.tokenizer.encode(text, false).unwrap());
        let whole = taken.is_ok() && matcher.peek().unwrap().may_end;
        assert_eq!(whole, good.contains(text), "{text}");
    }
}

fn tool(name: &str, strict: bool) -> Value {
    let properties = json!({ name: { "$ref": "#/$defs/flag" } });
    let parameters = json!({ "properties": properties, "required": [name], "additionalProperties": false,
                             "$defs": { "flag": { "type": "boolean" } } });
    json!({ "type": "function", "function": { "name": name, "parameters": parameters, "strict": strict } })
}

#[test]
fn each_kind_of_constraint_allows_its_texts_and_no_others() {
    let model = model();
    let check = |fields, good, bad| assert_allows(&model, completion(fields), good, bad);
    let blanks = format!("{{{}}}", " ".repeat(65));
    let bad = ["[]", "{", &blanks];
    check(json!({ "response_format": { "type": "json_object" } }), &["{ \"a\":\n[1] }"], &bad);
    let schema = json!({ "name": "n", "schema": { "type": "integer", "maximum": 20 } });
    let format = json!({ "type": "json_schema", "json_schema": schema });
    check(json!({ "response_format": format }), &["20", "-3"], &["21", ""]);
    check(json!({ "guided_json": r#"{"const": "a"}"# }), &["\"a\""], &["a"]);
    check(
        json!({ "structured_outputs": { "regex": r"^\d+/\w?$" } }),
        &["1/a", "12/"],
        &["٣/", "1"],
    );
    check(json!({ "guided_regex": "" }), &[""], &["a"]);
    check(json!({ "guided_choice": ["a\"", "a\"\n", ""] }), &["a\"", "a\"\n", ""], &["a"]);
    let lark = "start: \"(\" start? \")\" // nested";
    check(json!({ "structured_outputs": { "grammar": lark } }), &["(())"], &["(()"]);
    let gbnf = r#"# A list.
        root ::= item ("," item){0,2}
        item ::=
            [^\][,#/"]+ | # words
            "[" Item "]"
        Item ::= . "\"::=""#;
    let good = ["a b", "a,[\n\"::=],c"];
    check(json!({ "guided_grammar": gbnf }), &good, &["a,b,c,d", "[a]", "#", "/"]);
}

#[test]
fn reasoning_is_left_free_and_the_answer_after_it_is_not() {
    let model = model_with("<think>");
    let after =
        |prompt| json!({ "messages": [{ "role": "u", "content": prompt }], "guided_regex": "a+" });
    assert_allows(&model, after(""), &["aa", "<think>b</think>\n\na"], &["b</think>a", "<think>a"]);
    assert_allows(&model, after("<think>\n"), &["b\n</think>a"], &["a", "</think>b</think>a"]);
    assert_allows(&model, after("</think>"), &["a"], &["<think></think>a"]);
}

#[test]
fn a_model_that_may_choose_is_held_to_a_strict_tool_or_to_the_format_of_its_text() {
    let body = |strict, more| merged(chat(json!({ "tools": [tool("f", strict)] })), more);
    assert!(validate(&model(), &body(false, json!({}))).unwrap().job.rules.grammar.is_none());
    for (signs, call) in [
        (QWEN, "Well.<tool_call>\n{\"name\": \"f\", \"arguments\": {\"f\": true}}\n</tool_call>"),
        (GRANITE, r#"Well.<|tool_call|>[{"name": "f", "arguments": {"f": true}}]"#),
        (GRANITE, r#"<tool_call>[{"name": "f", "arguments": {"f": true}}]"#),
        (LLAMA, r#"{"name": "f", "parameters": {"f": true}}"#),
    ] {
        let bad = call.replace("true", "1");
        assert_allows(&model_with(signs), body(true, json!({})), &[call, "No <need>."], &[&bad]);
    }
    let call = r#"<|python_tag|>{"name": "f", "parameters": {"f": true}}"#;
    let either = body(false, json!({ "response_format": { "type": "json_object" } }));
    assert_allows(&model_with(LLAMA), either, &[call, r#"{"n": 1}"#], &["No need."]);
}

#[test]
fn whatever_the_grammar_of_required_calls_allows_is_read_back_as_valid_calls() {
    let mut rng = fastrand::Rng::with_seed(5);
    let named = json!({ "type": "function", "function": { "name": "get_all" } });
    for signs in [QWEN, GRANITE, LLAMA, DEEPSEEK_V3, DEEPSEEK_V3_1] {
        let model = model_with(signs);
        for choice in [json!("required"), named.clone()].iter().cycle().take(12) {
            let tools = [tool("get", false), tool("get_all", false)];
            let body = chat(json!({ "tools": tools, "tool_choice": choice }));
            let (mut matcher, mut events) = (matcher(&model, &body), Vec::new());
            loop {
                let next = matcher.peek().unwrap();
                let allowed = |&id: &u32| next.allowed[id as usize / 32] >> (id % 32) & 1 == 1;
                let tokens = (0..VOCAB).filter(allowed).chain(next.may_end.then_some(EOS));
                let token = rng.choice(Vec::from_iter(tokens)).unwrap();
                events.push(Event::Token(Picked { token, logprob: None, top: Vec::new() }));
                if token == EOS {
                    break events.push(Event::End(Ok(Finish::Stop)));
                }
                matcher.take(&[token]).unwrap();
            }
            let reply = joined(read(begin(&model, &body), events, || rng.bool()));
            assert_eq!(reply.said.text, "", "{signs}");
            let names: Vec<_> = reply.said.calls.iter().flat_map(|call| &call.name).collect();
            match choice.as_str() {
                Some(_) => assert_eq!(json!(reply.finish), "tool_calls"),
                None => assert_eq!(json!([reply.finish, names]), json!(["stop", ["get_all"]])),
            }
            for (name, call) in names.into_iter().zip(&reply.said.calls) {
                let arguments: Value = serde_json::from_str(&call.arguments).unwrap();
                assert!(arguments[name].is_boolean(), "{call:?}");
            }
        }
    }
}

#[test]
fn a_grammar_keeps_the_end_of_sequence_that_the_request_would_ignore() {
    let body = completion(json!({ "guided_regex": "a", "ignore_eos": true }));
    assert_eq!(validate(&model(), &body).unwrap().job.stop_tokens, [EOS, END]);
}
