//! Chat templates. `fixtures/tools.txt` is what transformers 5.17 renders from `tools.jinja` and
//! `tools.json`, given each call's arguments as an object.

use serde_json::{Value, json};

use super::checkpoint::*;
use crate::error::Result;
use crate::http::body::{Route, parse};

const TOOLS_TEMPLATE: &str = include_str!("fixtures/tools.jinja");

fn render(files: &Value, body: &str) -> Result<String> {
    let (request, _) = parse(Route::Chat, body.as_bytes())?;
    Ok(request.prompts[0].tokenize(&load(files).unwrap(), None)?.text.unwrap())
}

fn with_file(template: &str) -> Value {
    let mut files = files();
    files["chat_template.jinja"] = template.into();
    files
}

#[test]
fn tools_null_content_and_tool_history_render_as_in_transformers() {
    let prompt = render(&with_file(TOOLS_TEMPLATE), include_str!("fixtures/tools.json"));
    assert_eq!(prompt.unwrap(), include_str!("fixtures/tools.txt"));
}

#[test]
fn a_template_that_cannot_take_null_content_gets_it_empty() {
    let body = r#"{"messages": [{"role": "assistant", "content": null, "tool_calls": null}]}"#;
    assert_eq!(render(&files(), body).unwrap(), "<s>assistant:;");
}

#[test]
fn a_template_that_joins_arguments_to_text_gets_them_as_they_were_sent() {
    let files = with_file(
        "{{ messages[0].content }}{{ '(' + messages[0].tool_calls[0].function.arguments }}",
    );
    let calls = json!([{ "function": { "arguments": "{\"a\":1}" } }]);
    let body = json!({ "messages": [{ "role": "assistant", "tool_calls": calls }] });
    assert_eq!(render(&files, &body.to_string()).unwrap(), "None({\"a\":1}");
}

#[test]
fn a_request_gives_the_template_variables_and_earlier_reasoning() {
    let files = with_file(
        "{{ enable_thinking }} {{ mood }} {{ documents[0].text }} {{ messages[0].reasoning_content }}",
    );
    let body = json!({
        "messages": [{ "role": "assistant", "content": "", "reasoning": "hm" }], "reasoning_effort": "none",
        "chat_template_kwargs": { "mood": "calm" }, "documents": [{ "text": "d" }],
    });
    assert_eq!(render(&files, &body.to_string()).unwrap(), "False calm d hm");
}

#[test]
fn a_prompt_may_stop_after_the_last_message_or_inside_it() {
    let ended = |filter: &str, field: &str, on: bool| {
        let template = "{{ messages[0].content@ }}.{{ 'next' if add_generation_prompt }}";
        let body = json!({ "messages": [{ "role": "assistant", "content": "so " }], field: on });
        render(&with_file(&template.replace('@', filter)), &body.to_string()).unwrap()
    };
    assert_eq!(ended("", "add_generation_prompt", false), "so .");
    assert_eq!(ended("", "continue_final_message", true), "so ");
    assert_eq!(ended("|trim", "continue_final_message", true), "so");
}

#[test]
fn text_parts_are_joined_and_a_developer_is_the_system() {
    let parts = json!([{ "type": "text", "text": "a" }, { "type": "text", "text": "b" }]);
    let body = json!({ "messages": [{ "role": "developer", "content": parts }] });
    assert_eq!(render(&files(), &body.to_string()).unwrap(), "<s>system:a\nb;");
}

#[test]
fn among_named_templates_tools_choose_their_own() {
    let mut files = files();
    files["tokenizer_config.json"]["chat_template"] = json!([
        { "name": "tool_use", "template": "armed" },
        { "name": "default", "template": "plain" },
    ]);
    let mut body = json!({ "messages": [{ "role": "user", "content": "" }], "tools": [{}] });
    assert_eq!(render(&files, &body.to_string()).unwrap(), "armed");
    body["tool_choice"] = "none".into();
    assert_eq!(render(&files, &body.to_string()).unwrap(), "plain");
}

#[test]
fn a_block_that_marks_text_for_training_is_printed_as_it_is() {
    let files = with_file("a {%- generation -%} b{% endgeneration %}c");
    assert_eq!(render(&files, &chat(json!({})).to_string()).unwrap(), "abc");
}

#[test]
fn absent_tools_are_not_iterable() {
    let files = with_file("{{ tools is iterable }} {{ messages is iterable }}");
    assert_eq!(render(&files, &chat(json!({})).to_string()).unwrap(), "False True");
}

#[test]
fn a_template_can_print_the_date() {
    let files = with_file("{{ strftime_now('%Y %B') }}");
    let printed = render(&files, r#"{"messages": [{"role": "user", "content": ""}]}"#).unwrap();
    let date = jiff::civil::Date::strptime("%d %Y %B", format!("1 {printed}")).unwrap();
    assert!(date.year() >= 2025);
}

#[test]
fn the_client_is_told_why_a_template_refuses_or_that_there_is_none() {
    let body = r#"{"messages": [{"role": "critic", "content": ""}]}"#;
    let refusal = render(&with_file(TOOLS_TEMPLATE), body).unwrap_err().to_string();
    assert!(refusal.contains("No critics here"), "{refusal}");

    let mut files = files();
    files["tokenizer_config.json"] = Value::Null;
    assert!(render(&files, body).unwrap_err().to_string().contains("no chat template"));
}

#[test]
fn a_template_saved_on_windows_renders_the_same_and_a_message_keeps_its_line_endings() {
    let windows = format!("\u{feff}{}", TOOLS_TEMPLATE.replace('\n', "\r\n"));
    let prompt = render(&with_file(&windows), include_str!("fixtures/tools.json"));
    assert_eq!(prompt.unwrap(), include_str!("fixtures/tools.txt"));

    let body = r#"{"messages": [{"role": "user", "content": "b\r\nc"}]}"#;
    assert_eq!(render(&with_file("a\r{{ messages[0].content }}"), body).unwrap(), "a\nb\r\nc");
}
