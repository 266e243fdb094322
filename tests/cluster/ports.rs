//! The ports that are not for clients.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use baton_tests::{Cluster, Folder, Process, Seeded, Via, baton, with};
use serde_json::json;

use crate::greedy;
use crate::handoff::{ALWAYS, split};

/// Where a process listens, by TCP over IPv4. It must not listen over IPv6.
fn listeners(pid: u32) -> Vec<SocketAddr> {
    let files = std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    let own: Vec<_> = files.filter_map(|file| file.path().read_link().ok()).collect();
    let table =
        |name| std::fs::read_to_string(format!("/proc/{pid}/net/{name}")).unwrap_or_default();
    let listener = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        (fields[3] == "0A" && own.contains(&format!("socket:[{}]", fields[9]).into())).then(|| {
            let (ip, port) = fields[1].split_once(':').unwrap();
            let ip = u32::from_str_radix(ip, 16).expect("it is IPv4").to_ne_bytes();
            SocketAddr::from((ip, u16::from_str_radix(port, 16).unwrap()))
        })
    };
    (table("tcp") + &table("tcp6")).lines().filter_map(listener).collect()
}

#[test]
fn all_listeners_are_on_loopback_unless_told_and_a_bad_frame_closes_only_its_connection() {
    for command in ["up", "coordinator"] {
        let help = Process::run(&mut baton(&[command, "--help"]), "").stdout;
        assert!(
            ["8000", "50051"]
                .iter()
                .all(|port| help.contains(&format!("default: 127.0.0.1:{port}")))
        );
    }
    let folder = Folder::of(Seeded::GraniteMoe);
    let mut up = baton(&["up", folder.path(), ALWAYS, "--generation-ranks=2"]);
    let cluster = Cluster::start(up.env_remove("BATON_INTERNAL").env_remove("BATON_PROBES"));
    let before = (cluster.each("pid"), cluster.each("epoch"));
    let all: Vec<_> =
        before.0.iter().copied().chain([cluster.process.pid()]).flat_map(listeners).collect();
    assert!(all.len() == 6 && all.iter().all(|address| address.ip().is_loopback()), "{all:?}");

    for address in all {
        let mut stranger = TcpStream::connect(address).unwrap();
        // It may be hung up on before it has finished.
        drop(stranger.write_all(&[0xff; 256]));
        drop(stranger.read_to_end(&mut Vec::new()));
    }
    cluster.ask(Via::Grpc, &greedy(1, 100, 8));
    assert_eq!((cluster.each("pid"), cluster.each("epoch")), before);
    assert_eq!(cluster.handoffs("done"), 1);
}

#[test]
fn a_request_cannot_name_a_peer() {
    let (folder, mock) = (Folder::of(Seeded::Llama), TcpListener::bind("127.0.0.1:0").unwrap());
    let (cluster, port) =
        (split(folder.path(), &["--prefill=1"]), mock.local_addr().unwrap().port());
    let peer =
        json!({ "do_remote_prefill": true, "remote_host": "127.0.0.1", "remote_port": port });
    let plain = cluster.ask(Via::Http, &greedy(1, 100, 8)).ids;
    for fields in [
        json!({ "kv_transfer_params": peer }),
        json!({ "disaggregated_params": { "ctx_info_endpoint": format!("127.0.0.1:{port}") } }),
        json!({ "bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": 1 }),
    ] {
        match cluster.try_ask(Via::Http, &with(&greedy(1, 100, 8), fields)) {
            Ok(reply) => assert_eq!(reply.ids, plain),
            Err(refused) => assert_eq!(refused.status, "400"),
        }
    }
    mock.set_nonblocking(true).unwrap();
    assert_eq!(mock.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}
