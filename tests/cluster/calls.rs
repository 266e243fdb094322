//! Calls that end early free what they held, and the gRPC port describes itself.

use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;

use baton_proto::v1::inference_client::InferenceClient;
use baton_tests::{Cluster, Folder, Seeded, Via, eventually, generate_request, seeded, with};
use serde_json::{Value, json};
use tonic::Code;
use tonic::transport::Endpoint;
use tonic_reflection::pb::v1::ServerReflectionRequest;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
use tonic_reflection::pb::v1::server_reflection_response::MessageResponse;

use crate::greedy;

const CONTEXT: usize = 1 << 19;

fn roomy() -> Folder {
    Folder::changed(Seeded::Llama, |draft| draft.config["max_position_embeddings"] = CONTEXT.into())
}

/// A cluster of one row, and a request that would hold the row for hours.
fn endless() -> (Folder, Cluster, Value) {
    let folder = roomy();
    let cluster =
        Cluster::up(folder.path(), &["--max-sequences=1", &format!("--max-context={CONTEXT}")]);
    (folder, cluster, greedy(1, 8, CONTEXT - 8))
}

fn wait_until_running(cluster: &Cluster) {
    eventually("the request runs", || (cluster.each("free_rows") == [0]).then_some(()));
}

#[track_caller]
fn serves_the_next(cluster: &Cluster) {
    cluster.returns_to_baseline();
    assert_eq!(cluster.ask(Via::Grpc, &greedy(2, 8, 4)).ids.len(), 4);
}

#[test]
fn a_cancelled_call_frees_its_place_whether_running_or_queued() {
    let (_folder, cluster, request) = endless();
    let call =
        || cluster.runtime.block_on(cluster.inference().generate(generate_request(&request)));
    let running = call().unwrap();
    wait_until_running(&cluster);
    let queued = call().unwrap();
    eventually("the second waits", || (cluster.live_requests() == 2).then_some(()));

    drop(queued);
    eventually("the second has gone", || (cluster.live_requests() == 1).then_some(()));
    drop(running);
    serves_the_next(&cluster);
}

#[test]
fn a_deadline_ends_the_stream_and_frees_its_place() {
    let (_folder, cluster, request) = endless();
    let mut request = tonic::Request::new(generate_request(&request));
    request.set_timeout(Duration::from_secs(2));
    let call = cluster.runtime.block_on(cluster.inference().generate(request));
    let mut stream = call.unwrap().into_inner();

    // The stream is neither read nor dropped, so only the deadline can free the row.
    serves_the_next(&cluster);
    let status = loop {
        match cluster.runtime.block_on(stream.message()) {
            Ok(message) => assert!(message.is_some(), "the stream ended well"),
            Err(status) => break status,
        }
    };
    assert_eq!(status.code(), Code::DeadlineExceeded);
}

#[test]
fn an_http_client_that_hangs_up_frees_its_place() {
    let (_folder, cluster, request) = endless();
    for stream in [false, true] {
        let body = with(&request, json!({ "stream": stream })).to_string();
        let mut connection = TcpStream::connect(&cluster.http).unwrap();
        let head = "POST /v1/completions HTTP/1.1\r\nhost: baton\r\ncontent-type: application/json";
        write!(connection, "{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).unwrap();
        wait_until_running(&cluster);
        drop(connection);
        serves_the_next(&cluster);
    }
}

#[test]
fn requests_that_may_each_fill_the_cache_still_run_together() {
    let folder = roomy();
    let sizes = ["--max-context", "--cache-tokens"].map(|option| format!("{option}={CONTEXT}"));
    let cluster = Cluster::up(folder.path(), &["--max-sequences=2", &sizes[0], &sizes[1]]);
    let request = json!({ "prompt": [5, 6], "ignore_eos": true });
    let mut replies = [(); 2].map(|()| cluster.begin(&request));
    assert!(replies.iter_mut().all(|reply| cluster.next(reply).is_some()));
    wait_until_running(&cluster);
}

#[test]
fn a_reader_that_stalls_delays_nobody_and_later_gets_all_of_its_reply() {
    let folder = Folder::of(Seeded::Llama);
    let cluster = Cluster::up(folder.path(), &["--max-sequences=1"]);
    let request = with(&greedy(1, 8, 300), json!({ "logprobs": 20 }));
    let mut stalled = cluster.runtime.block_on(async {
        // Its window is full after the first few tokens.
        let endpoint = Endpoint::from_shared(format!("http://{}", cluster.grpc)).unwrap();
        let channel = endpoint.initial_stream_window_size(1024).connect().await.unwrap();
        InferenceClient::new(channel).generate(generate_request(&request)).await.unwrap()
    });
    let next = cluster.ask(Via::Grpc, &request);
    cluster.returns_to_baseline();
    let late = std::iter::from_fn(|| cluster.next(stalled.get_mut()));
    assert_eq!(late.flat_map(|delta| delta.token_ids).collect::<Vec<_>>(), next.ids);
}

#[test]
fn a_stop_string_ends_the_work_as_well_as_the_reply() {
    let (_folder, cluster, request) = endless();
    let text = cluster.ask(Via::Grpc, &with(&request, json!({ "max_tokens": 40 }))).text;
    let stop: String = text.chars().skip(10).take(5).collect();
    for via in Via::ALL {
        let reply = cluster.ask(via, &with(&request, json!({ "stop": [stop] })));
        assert_eq!((&*reply.text, &*reply.finish), (text.split(&stop).next().unwrap(), "stop"));
        serves_the_next(&cluster);
    }
}

#[test]
fn the_grpc_port_describes_its_model_and_its_public_services() {
    let folder = Folder::of(Seeded::Qwen3);
    let cluster = Cluster::up(folder.path(), &[]);
    let model = cluster
        .runtime
        .block_on(cluster.inference().get_model(baton_proto::v1::GetModelRequest {}));
    let model = model.unwrap().into_inner();
    assert_eq!(model.name, folder.path());
    assert_eq!(
        [model.vocab_size, model.max_context],
        [seeded::VOCAB as u32, seeded::CONTEXT as u32]
    );

    let message_request = Some(MessageRequest::ListServices(String::new()));
    let request = ServerReflectionRequest { host: String::new(), message_request };
    let answer = cluster.runtime.block_on(async {
        let mut client = ServerReflectionClient::new(cluster.channel.clone());
        let answers = client.server_reflection_info(tokio_stream::once(request)).await;
        answers.unwrap().into_inner().message().await.unwrap().unwrap().message_response
    });
    let Some(MessageResponse::ListServicesResponse(list)) = answer else { panic!("{answer:?}") };
    let mut names: Vec<_> = list.service.iter().map(|service| &service.name).collect();
    names.sort();
    let reflection = "grpc.reflection.v1.ServerReflection";
    assert_eq!(names, ["baton.v1.Inference", "grpc.health.v1.Health", reflection]);
}
