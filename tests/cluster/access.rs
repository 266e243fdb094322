//! API keys and TLS on the two public ports.

use baton_proto::v1::GetModelRequest;
use baton_tests::{Caller, Certificate, Cluster, Folder, Process, Seeded, Via, baton};
use tonic::Code;
use tonic::codegen::http::uri::PathAndQuery;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use crate::greedy;

/// Every path in the gateway's table of routes, and one that is in none.
fn paths() -> Vec<String> {
    let table = include_str!("../../services/gateway/src/http/mod.rs");
    let routes = table.split(".route(").skip(1).map(|rest| rest.split('"').nth(1).unwrap());
    routes.chain(["/elsewhere"]).map(|path| path.replace(['{', '*', '}'], "")).collect()
}

/// Every method of the public service, those of reflection, and one that is in neither.
fn methods() -> Vec<String> {
    let lines = include_str!("../../proto/baton/v1/inference.proto").lines();
    let own = lines.filter_map(|line| line.trim().strip_prefix("rpc ")?.split('(').next());
    let reflection = ["v1", "v1alpha"]
        .map(|version| format!("/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"));
    let own = own.chain(["Elsewhere"]).map(|method| format!("/baton.v1.Inference/{method}"));
    own.chain(reflection).collect()
}

/// The code with which a call of an empty message begins.
fn call(caller: &Caller, method: &str) -> Code {
    let mut client = tonic::client::Grpc::new(caller.channel.clone());
    let codec = tonic_prost::ProstCodec::<GetModelRequest, GetModelRequest>::default();
    caller.runtime.block_on(async {
        client.ready().await.unwrap();
        let path = PathAndQuery::try_from(method).unwrap();
        let reply = client.server_streaming(caller.request(GetModelRequest {}), path, codec).await;
        reply.map_or_else(|status| status.code(), |_| Code::Ok)
    })
}

#[test]
fn every_route_and_method_but_the_health_checks_needs_a_key() {
    let folder = Folder::of(Seeded::Llama);
    let mut cluster = Cluster::up(folder.path(), &["--api-key=old,new"]);
    assert!(paths().len() > 6 && methods().len() > 5);
    for (key, known) in
        [("", false), ("ne", false), ("old,new", false), ("old", true), ("new", true)]
    {
        let caller = Caller::new(&cluster.http, &cluster.grpc, key, None);
        for (method, path) in paths().iter().flat_map(|path| [("GET", path), ("POST", path)]) {
            assert_eq!(caller.send(method, path).unwrap().0 != 401, known, "{method} {path}");
        }
        for method in methods() {
            assert_eq!(call(&caller, &method) != Code::Unauthenticated, known, "{method}");
        }
        assert_eq!(caller.send("GET", "/health").unwrap().0, 200);
    }
    assert_eq!(cluster.get("/v1/models").1["error"]["code"], "invalid_api_key");
    let mut health = HealthClient::new(cluster.channel.clone());
    cluster.runtime.block_on(health.check(HealthCheckRequest::default())).unwrap();
    assert_eq!(cluster.process.probe("/livez"), 200);
}

#[test]
fn both_ports_take_only_tls_and_the_commands_speak_it() {
    let (folder, certificate) = (Folder::of(Seeded::Llama), Certificate::default());
    let mut up = baton(&["up", folder.path(), "--api-key=key"]);
    up.env("BATON_TLS_CERT", certificate.chain()).env("BATON_TLS_KEY", certificate.key());
    let mut up = Process::spawn(&mut up);
    let urls = ["HTTP", "gRPC"].map(|label| up.printed(label));
    let [http, grpc] = urls.each_ref().map(|url| url.strip_prefix("https://").unwrap());
    // Callers that never start their handshakes hold nobody up.
    let _silent = [http, grpc].map(|address| std::net::TcpStream::connect(address).unwrap());

    for via in Via::ALL {
        let ask = |root| Caller::new(http, grpc, "key", root).tokens(via, &greedy(1, 20, 8));
        let stranger = Certificate::default();
        assert!(ask(None).is_err() && ask(Some(&stranger)).is_err());
        assert_eq!(ask(Some(&certificate)).unwrap().len(), 8);
    }
    let commands = [
        &["status", "--http", &urls[0]][..],
        &["chat", "hi", "--max-tokens=2", "--grpc", &urls[1]],
    ];
    for arguments in commands {
        let mut command = baton(arguments);
        command.env("SSL_CERT_FILE", certificate.chain());
        Process::run(&mut command, "").failed_with(&["--api-key"]);
        let ended = Process::run(command.env("BATON_API_KEY", "key"), "");
        assert!(ended.status.success(), "{ended:#?}");
    }
}

#[test]
fn an_unfit_key_or_certificate_is_refused_by_name() {
    let [own, other] = [(); 2].map(|()| Certificate::default());
    for (chain, key, cause) in [
        (own.chain(), other.key(), "does not go with"),
        (own.key(), own.key(), "no certificate"),
        (own.chain(), own.chain(), "private key"),
    ] {
        let mut up = baton(&["up", "/nowhere", "--tls-cert"]);
        Process::run(up.arg(chain).arg("--tls-key").arg(key), "").failed_with(&[cause]);
    }
    for keys in ["", "a,,b", "a b"] {
        let mut up = baton(&["up", "/nowhere"]);
        Process::run(up.env("BATON_API_KEY", keys), "").failed_with(&["--api-key"]);
    }
}
