//! Whole commands against scripted servers.

use serde_json::{Value, json};

use super::{parse, servers};

/// What two users with one request each for 4 tokens left behind.
struct Outcome {
    error: Option<String>,
    printed: String,
    run: Value,
    dir: tempfile::TempDir,
}

async fn bench(url: String, options: &str) -> Outcome {
    let (dir, mut printed) = (tempfile::tempdir().unwrap(), Vec::new());
    let json = dir.path().join("runs.json");
    let shape = "users 2 --rounds 1 --output 4 --spread 0 --warm 0";
    let line = format!("{shape} --url {url} --json {} {options}", json.display());
    let error = crate::run(parse(line.trim()), &mut printed).await.err().map(|e| e.to_string());
    let file: Value = serde_json::from_slice(&std::fs::read(json).unwrap()).unwrap();
    Outcome {
        error,
        printed: String::from_utf8(printed).unwrap(),
        run: file["runs"][0].clone(),
        dir,
    }
}

fn ids(count: usize, finish: Option<&str>) -> Value {
    json!({"choices": [{"text": "", "token_ids": vec![7; count], "finish_reason": finish}]})
}

#[tokio::test]
async fn tokens_are_counted_by_their_ids_and_no_split_is_made_up() {
    let url = servers::openai(|_, _, _| (200, vec![ids(1, None), ids(3, Some("length"))])).await;
    let Outcome { error, printed, run, .. } = bench(url, "").await;
    assert_eq!((error, &run["requests"], &run["label"]), (None, &json!(2), &json!("mock")));
    assert!(printed.contains("Latency") && !printed.contains("Split"), "{printed}");
}

#[tokio::test]
async fn a_chat_without_ids_is_counted_by_its_usage() {
    let url = servers::openai(|path, headers, body| {
        assert_eq!(path, "/v1/chat/completions");
        assert_eq!(headers["authorization"], "Bearer sesame");
        assert!(body["messages"][0]["content"].is_string() && body.get("ignore_eos").is_none());
        let text = json!({"choices": [{"delta": {"content": "all"}, "finish_reason": "length"}]});
        let usage = json!({"completion_tokens": 4, "timing": {"queue_ms": 5}});
        (200, vec![text, json!({"choices": [], "usage": usage})])
    });
    let options = r#"--prompts chat --api-key sesame --extra-body {"ignore_eos":null}"#;
    let Outcome { error, run, .. } = bench(url.await, options).await;
    assert_eq!((error, &run["split"]["queue_ms"]["mean"]), (None, &json!(5.0)));
}

#[tokio::test]
async fn failed_and_short_replies_are_reported_and_fail_the_command() {
    let cases: [(servers::Script, _, _); 5] = [
        (|_, _, _| (429, vec![json!({"error": {"message": "full"}})]), "failed", "HTTP 429: full"),
        (|_, _, _| (200, vec![ids(1, None), json!({"error": "lost"})]), "failed", "lost"),
        (|_, _, _| (200, vec![ids(4, None)]), "failed", "ended before"),
        (|_, _, _| (200, vec![ids(5, Some("length"))]), "failed", "more tokens"),
        (|_, _, _| (200, vec![ids(3, Some("stop"))]), "short", "fewer tokens"),
    ];
    for (script, kind, cause) in cases {
        let Outcome { error, printed, run, .. } = bench(servers::openai(script).await, "").await;
        assert!(error.is_some() && run[kind] == 2 && printed.contains(cause), "{printed}");
    }
}

#[tokio::test]
async fn grpc_replies_give_the_split_and_the_cached_share() {
    let Outcome { error, printed, run, .. } =
        bench(servers::grpc().await, "--api-key sesame").await;
    assert_eq!((error, &run["cached_percent"]), (None, &json!(25.0)));
    assert!(run["split"]["transfer_ms"]["p50"] == 3.0 && run["split"]["retries"] == 4);
    assert!(printed.contains("transfer mean"), "{printed}");
}

#[tokio::test]
async fn a_report_compares_earlier_files_and_keeps_labels_as_text() {
    let first = bench(servers::grpc().await, "--api-key sesame --label <img>&").await;
    let second = bench(servers::grpc().await, "--api-key sesame --label peer").await;
    let (a, b) = (first.dir.path().display(), second.dir.path().display());
    let line = format!("report {a}/runs.json {b}/runs.json --html {a}/report.html");
    crate::run(parse(&line), &mut Vec::new()).await.unwrap();
    let page = std::fs::read_to_string(format!("{a}/report.html")).unwrap();
    assert!(page.contains(">&lt;img&gt;&amp;</text>") && page.contains(">peer</text>"));
    assert!(!page.contains("<img>") && !page.contains("NaN"));
}
