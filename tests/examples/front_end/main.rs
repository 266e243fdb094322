//! What the gateway and the coordinator cost, with workers that take no time. It runs a real
//! `baton coordinator`, found through `BATON_BIN`, and reads its use of CPU and memory from Linux.
//!
//! With arguments, it runs only the parts that they name: `lockstep`, `ahead`, `delay`, `first`
//! and `stall`.

mod clients;
mod workers;

use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_tests::{Cluster, Via, baton};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;
use tokio::runtime::{Builder, Runtime};
use tokio::time::sleep;

use clients::Client;
use workers::Tally;

/// Only its tokenizer is used.
const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const WINDOW: Duration = Duration::from_secs(2);
const PROTOCOLS: [Via; 2] = [Via::HttpStream, Via::Grpc];

/// A coordinator with its workers. They and the clients share one thread, which stops first.
struct Bench {
    runtime: Runtime,
    cluster: Cluster,
    tally: Arc<Tally>,
}

impl Bench {
    /// A worker steps once its last tokens have been read, but at most once in `period`.
    fn start(streams: usize, workers: usize, period: Duration) -> Self {
        let cluster = Cluster::start(&mut baton(&["coordinator", MODEL]));
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let tally = Arc::new(Tally::new(streams, workers, period));
        runtime.block_on(workers::join(&cluster.internal, &tally));
        cluster.until(workers, "ready");
        Self { runtime, cluster, tally }
    }

    /// Opens every stream, and then does `meanwhile` for a window. Gives the coordinator's CPU time
    /// for a token, and each token's delay.
    fn stream(&self, via: Via, unread: usize, meanwhile: impl Future) -> (Duration, Vec<Duration>) {
        self.runtime.block_on(async {
            clients::open_streams(&self.cluster, via, &self.tally).await;
            self.tally.run(unread);
            sleep(WINDOW / 4).await;
            let (_, before) = (self.tally.take_delays(), self.cpu_time());
            tokio::join!(sleep(WINDOW), tokio::time::timeout(WINDOW, meanwhile)).0;
            let delays = self.tally.take_delays();
            ((self.cpu_time() - before) / delays.len() as u32, delays)
        })
    }

    /// A number from one of the coordinator's files in `/proc`.
    fn statistic(&self, file: &str, field: usize) -> u64 {
        let text = std::fs::read_to_string(format!("/proc/{}/{file}", self.cluster.process.pid()));
        text.unwrap().split(' ').nth(field).unwrap().parse().unwrap()
    }

    fn cpu_time(&self) -> Duration {
        let [user, system] = [13, 14].map(|field| self.statistic("stat", field));
        Duration::from_millis(10 * (user + system))
    }
}

fn percentiles(mut times: Vec<Duration>) -> String {
    times.sort_unstable();
    let [median, tail] = [50, 99].map(|percent| times[times.len() * percent / 100]);
    format!("median {median:.2?}, 99th percentile {tail:.2?}")
}

fn cost(sockets: usize, unread: usize) {
    println!("CPU time, with workers at most {unread} steps ahead of their readers:");
    for (streams, workers) in [(2000, 32), (20_000, 256)] {
        for via in PROTOCOLS {
            let streams = if via == Via::Grpc { streams } else { streams.min(sockets) };
            let bench = Bench::start(streams, workers, Duration::ZERO);
            let (cost, _) = bench.stream(via, unread, async {});
            let rate = 1.0 / cost.as_secs_f64();
            let load = format!("{via:?}, {streams} streams, {workers} workers");
            println!("{load}: {cost:.2?} a token, {rate:.0} tokens a second");
        }
    }
}

fn delay() {
    let period = Duration::from_millis(40);
    for via in PROTOCOLS {
        let (_, delays) = Bench::start(2000, 32, period).stream(via, 1, async {});
        println!("{via:?}, 2000 streams, a step in {period:?}: delay {}", percentiles(delays));
    }
    let bench = Bench::start(64, 4, period / 10);
    let body = json!({ "prompt": "Ice floats, as it is less dense than water. ".repeat(10_000) });
    let tokenize = async {
        let (mut client, body) = (Client::connect(&bench.cluster.http).await, body.to_string());
        loop {
            client.post("/tokenize", &body).await;
            client.read_until(b"null}").await;
        }
    };
    let (_, delays) = bench.stream(Via::HttpStream, 1, tokenize);
    println!("64 streams beside prompts of 110,000 tokens: delay {}", percentiles(delays));
}

fn first() {
    for via in PROTOCOLS {
        let bench = Bench::start(1, 1, Duration::ZERO);
        let times = bench.runtime.block_on(clients::first_tokens(&bench.cluster, via, 2000));
        println!("{via:?}, a prompt of 1,024 ids: first token {}", percentiles(times));
    }
}

fn stall() {
    let (streams, tokens) = (64, 100_000);
    let bench = Bench::start(streams, 1, Duration::ZERO);
    let resident = || bench.statistic("statm", 1) as usize * 4096;
    let before = resident();
    bench.runtime.block_on(async {
        let _unread = clients::stalled(&bench.cluster, streams, tokens).await;
        bench.tally.run(tokens);
        let began = Instant::now();
        while began.elapsed() < WINDOW / 4 || bench.cluster.live_requests() > 0 {
            sleep(WINDOW / 10).await;
        }
        let bytes = (resident() - before) / (streams * tokens);
        println!("{streams} stalled readers of {tokens} tokens: {bytes} bytes a token");
    });
}

fn main() {
    let files = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: files, maximum: files }).unwrap();
    let sockets = files.map_or(usize::MAX, |files| files as usize - 500);
    let parts: [(&str, &dyn Fn()); 5] = [
        ("lockstep", &|| cost(sockets, 1)),
        ("ahead", &|| cost(sockets, 8)),
        ("delay", &delay),
        ("first", &first),
        ("stall", &stall),
    ];
    let asked: Vec<_> = std::env::args().skip(1).collect();
    for (name, part) in parts {
        if asked.is_empty() || asked.iter().any(|asked| asked == name) {
            part();
        }
    }
}
