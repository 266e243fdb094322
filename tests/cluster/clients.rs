//! `baton chat` and `baton status`.

use baton_tests::{Cluster, Folder, Process, Seeded, Via, baton};
use serde_json::json;

#[test]
fn chat_answers_one_message_or_keeps_a_conversation() {
    let folder = Folder::of(Seeded::Qwen3);
    let cluster = Cluster::up(folder.path(), &[]);
    let mut messages = vec![json!({ "role": "system", "content": "Be brief." })];
    let [first, second] = ["Hello", "Go on"].map(|line| {
        messages.push(json!({ "role": "user", "content": line }));
        let body = json!({ "messages": messages, "max_tokens": 12, "temperature": 0.8, "seed": 5 });
        let text = cluster.ask(Via::Http, &body).text;
        messages.push(json!({ "role": "assistant", "content": text }));
        text
    });
    let chat = || {
        let mut command = baton(&["chat", "--grpc", &cluster.grpc, "--system", "Be brief."]);
        command.args(["--max-tokens=12", "--temperature=0.8", "--seed=5"]);
        command
    };

    assert_eq!(Process::run(chat().arg("Hello"), "").stdout, format!("{first}\n"));
    let ended = Process::run(&mut chat(), "Hello\n\nGo on\n");
    assert!(ended.status.success());
    assert_eq!((ended.stdout, ended.stderr), (format!("{first}\n{second}\n"), String::new()));
    Process::run(chat().arg("x".repeat(5000)), "").failed_with(&["context"]);
}

#[test]
fn status_prints_a_row_for_each_worker() {
    let folder = Folder::of(Seeded::Llama);
    let options = ["--groups=2", "--max-sequences=3", "--cache-tokens=320", "--served-name=tiny"];
    let cluster = Cluster::up(folder.path(), &options);
    let stdout = Process::run(&mut baton(&["status", "--http", &cluster.http]), "").stdout;

    let lines: Vec<_> = stdout.lines().collect();
    assert_eq!((lines.len(), lines[0]), (4, "tiny: serving up to 320 tokens, 0 queued"));
    for (line, worker) in lines[2..].iter().zip(cluster.workers()) {
        let cells: Vec<_> = line.split_whitespace().take(9).collect();
        let (id, group, pid) = (&worker["id"], &worker["group"], &worker["pid"]);
        assert_eq!(cells.join(" "), format!("{id} {group} 0 both ready {pid} 0 20/20 3/3"));
        assert_eq!(line.find("20/20"), lines[1].find("FREE PAGES"));
    }
}

#[test]
fn clients_name_the_address_at_which_nothing_answers() {
    // Bound and not listening, so nothing else can take the port and every connection is refused.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = socket.local_addr().unwrap().to_string();
    for [command, option] in [["chat", "--grpc"], ["status", "--http"]] {
        Process::run(&mut baton(&[command, option, &address]), "")
            .failed_with(&[&address, "refused"]);
    }
}
