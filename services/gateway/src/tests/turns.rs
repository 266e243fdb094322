//! Reasoning and calls to tools, read out of a model's text.

use serde_json::{Map, json};

use crate::turn::{Format, Offer, Reader, Said, Thinking};

pub const QWEN: &str = "<tool_call>";
pub const GRANITE: &str = "<|tool_call|>";
pub const LLAMA: &str = "<|start_header_id|>";
pub const DEEPSEEK_V3: &str = "<｜tool▁sep｜>```json";
pub const DEEPSEEK_V3_1: &str = "<｜tool▁sep｜>";

/// It has all that could be taken for the end of a call.
const TRICKY: &str = r#"{"a": "}</tool_call>\"```\\", "b": [1, {"é": null}]}"#;

/// For each format, a sign of its template and the calls `f(TRICKY)` and `g({})` as its models write them.
fn samples() -> [(&'static str, String); 7] {
    let of_deepseek = |calls: &str| {
        let calls = calls.replace('(', "<｜tool▁call▁begin｜>").replace(')', "<｜tool▁call▁end｜>");
        format!("<｜tool▁calls▁begin｜>{}<｜tool▁calls▁end｜>", calls.replace('/', DEEPSEEK_V3_1))
    };
    let (f, g) = (r#"{"name": "f", "arguments": @}"#, r#"{"name": "g", "arguments": {}}"#);
    [
        (QWEN, format!("<tool_call>\n{f}\n</tool_call>\n<tool_call>\n{g}\n</tool_call>")),
        (GRANITE, format!("<|tool_call|>[{f}, {g}]")),
        (GRANITE, r#"<tool_call>[{"arguments": @, "name": "f"},{"name":"g"}]"#.into()),
        (LLAMA, format!("{f}; {g}").replace("arguments", "parameters")),
        (LLAMA, format!("<|python_tag|>{f};{g}")),
        (DEEPSEEK_V3, of_deepseek("(function/f\n```json\n@\n```)\n(function/g\n```json\n{}\n```)")),
        (DEEPSEEK_V3_1, of_deepseek("(f/@)(g/{})")),
    ]
    .map(|(sign, text)| (sign, text.replace('@', TRICKY)))
}

fn reader(template: &str, thinking: Thinking, single: bool) -> Reader {
    let format = Format::of(template);
    let text = json!({ "anyOf": [{ "type": "string" }, { "type": "null" }] });
    let tools = Map::from_iter([
        ("f".into(), json!({ "id": text, "note": text })),
        ("g".into(), json!({})),
    ]);
    let offer = Offer { format, tools: tools.into(), bare: format.bare, single, named: false };
    Reader::new(thinking, Some(offer))
}

fn read(mut reader: Reader, text: &str) -> Said {
    let mut said = Said::default();
    reader.push(text, &mut said);
    reader.finish(&mut said);
    said
}

fn calls(said: &Said) -> Vec<(&str, &str)> {
    said.calls.iter().map(|call| (call.name.as_deref().unwrap(), &*call.arguments)).collect()
}

#[test]
fn every_format_gives_its_calls_after_reasoning_and_no_text() {
    for (template, text) in samples() {
        let text = format!("\n<think>\nA <tool_call>{{ or </thing>?\n</think>\n\n{text}\n");
        let said = read(reader(template, Thinking::Maybe, false), &text);
        assert_eq!(calls(&said), [("f", TRICKY), ("g", "{}")], "{text}");
        assert_eq!((&*said.reasoning, &*said.text), ("A <tool_call>{ or </thing>?\n", ""));
        assert_ne!(said.calls[0].id, said.calls[1].id);
    }
}

#[test]
fn a_turn_that_may_have_one_call_is_over_with_it() {
    for (template, text) in samples() {
        let (mut reader, mut said) = (reader(template, Thinking::No, true), Said::default());
        reader.push(&text, &mut said);
        assert_eq!((calls(&said), reader.is_complete()), (vec![("f", TRICKY)], true));
    }
}

#[test]
fn arguments_written_as_tags_become_json_of_the_types_that_the_tool_takes() {
    let arguments = [
        ("id", "7"),
        ("note", "None"),
        ("count", "7"),
        ("all", "True"),
        ("code", "a\n</function>\n"),
    ];
    let tags =
        arguments.map(|(key, text)| format!("<parameter={key}>\n{text}\n</parameter>\n")).concat();
    let call =
        |name, tags| format!("<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>\n");
    let said =
        read(reader("<function=", Thinking::No, false), &(call("f", &*tags) + &call("g", "")));
    let json = r#"{"id": "7", "note": null, "count": 7, "all": true, "code": "a\n</function>\n"}"#;
    assert_eq!((calls(&said), &*said.text), (vec![("f", json), ("g", "{}")], ""));
}

#[test]
fn text_round_calls_is_kept() {
    let text = "One <b>moment</b>.\n<tool_call>{\"name\": \"f\"}</tool_call>\nAsked. ";
    let said = read(reader(QWEN, Thinking::Maybe, false), text);
    assert_eq!((&*said.text, calls(&said)), ("One <b>moment</b>.\nAsked. ", vec![("f", "{}")]));
}

#[test]
fn what_never_becomes_a_call_is_text_to_the_letter() {
    for (template, text) in [
        (QWEN, " <thin air, then <think> and <tool_c"),
        (QWEN, "Write <tool_call> and then JSON."),
        (QWEN, "<tool_call>\n<function=f>\n</function>\n</tool_call>"),
        (QWEN, "<tool_call>{\"tool\": \"f\"}</tool_call>"),
        (QWEN, "<tool_call>\n{\"na"),
        (QWEN, r#"{"name": "f", "arguments": {}}"#),
        (LLAMA, r#"{"name": "Ada", "born": 1815}"#),
        (LLAMA, r#"Like so: {"name": "f", "parameters": {}}"#),
        (DEEPSEEK_V3_1, "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f"),
    ] {
        let said = read(reader(template, Thinking::Maybe, false), text);
        assert_eq!(said, Said { text: text.into(), ..Said::default() });
    }
}

#[test]
fn flawed_arguments_are_passed_on_and_spare_the_next_call() {
    let text = r#"<tool_call>{"name": "f", "arguments": {"a": [1}</tool_call>
                  <tool_call>{"name": "g", "arguments": "{\"b\": 2}"}"#;
    let said = read(reader(QWEN, Thinking::No, false), text);
    assert_eq!(
        (calls(&said), &*said.text),
        (vec![("f", r#"{"a": [1}"#), ("g", r#"{"b": 2}"#)], "")
    );
}

#[test]
fn arguments_are_sent_as_they_come() {
    let (mut reader, mut said) = (reader(QWEN, Thinking::No, false), Said::default());
    reader.push(r#"<tool_call>{"name": "f", "arguments": {"a": "b"#, &mut said);
    assert_eq!(calls(&said), [("f", r#"{"a": "b"#)]);
}

#[test]
fn the_end_of_the_prompt_says_whether_the_turn_starts_in_reasoning() {
    let parts = |prompt, text| {
        let said = read(Reader::new(Thinking::after(prompt), None), text);
        [said.reasoning, said.text]
    };
    assert_eq!(parts("<think>\n", "a</think>\nb"), ["a", "b"]);
    assert_eq!(parts("<think>\n", "cut</thi"), ["cut</thi", ""]);
    assert_eq!(parts("<think> said the user\n", "a</think>"), ["", "a</think>"]);
    assert_eq!(parts("<think></think>\n\n", "<think>a"), ["", "<think>a"]);
}

#[test]
fn the_pieces_of_any_cut_or_spliced_turn_join_to_the_whole_for_every_split() {
    let mut rng = fastrand::Rng::with_seed(4);
    for (template, text) in samples().iter().cycle().take(700) {
        let letters: Vec<_> = format!("<think>a</think> {text}").chars().collect();
        let [cut, resume] = [(); 2].map(|()| rng.usize(..=letters.len()));
        let letters = [&letters[..cut], &letters[resume..]].concat();
        // So that calls get the same ids.
        fastrand::seed(1);
        let whole = read(reader(template, Thinking::Maybe, false), &String::from_iter(&letters));
        fastrand::seed(1);
        let (mut reader, mut joined) = (reader(template, Thinking::Maybe, false), Said::default());
        for letters in letters.chunks(rng.usize(1..9)) {
            let mut piece = Said::default();
            reader.push(&String::from_iter(letters), &mut piece);
            joined.append(piece);
        }
        reader.finish(&mut joined);
        assert_eq!(joined, whole);
        assert!(
            whole.calls.iter().zip(0..).all(|(call, at)| call.index == at && call.id.is_some())
        );
    }
}
