//! A running coordinator, with or without workers, and the clients of both its protocols.

use std::process::Command;

use baton_proto::v1::GenerateResponse;
use baton_proto::v1::inference_client::InferenceClient;
use serde_json::Value;
use tokio::runtime::Runtime;
use tonic::Streaming;
use tonic::transport::{Channel, Endpoint};

use crate::process::{Process, Signal, baton, signal};
use crate::{Refused, Reply, Via, eventually, grpc, http};

/// `baton up` or `baton coordinator`, once it has printed its addresses.
pub struct Cluster {
    /// The process itself.
    pub process: Process,
    /// Its HTTP address, as `host:port`.
    pub http: String,
    /// Its gRPC address.
    pub grpc: String,
    /// Where workers join it.
    pub internal: String,
    /// A connection to `grpc`.
    pub channel: Channel,
    /// Drives that connection.
    pub runtime: Runtime,
}

impl Cluster {
    /// Runs `baton up MODEL OPTIONS` until it is ready.
    pub fn up(model: &str, options: &[&str]) -> Self {
        Self::start(baton(&["up", model]).args(options))
    }

    /// Runs `command` until it prints its addresses.
    pub fn start(command: &mut Command) -> Self {
        let mut process = Process::spawn(command);
        let http = process.printed("HTTP").replace("http://", "");
        let (grpc, internal) = (process.printed("gRPC"), process.printed("Internal"));
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(1).enable_all().build().unwrap();
        let endpoint = Endpoint::from_shared(format!("http://{grpc}")).unwrap();
        let channel = runtime.block_on(endpoint.connect()).unwrap();
        Self { process, http, grpc, internal, channel, runtime }
    }

    /// The command for one of its workers.
    pub fn worker(&self, group: u32, rank: u32) -> Command {
        let seat = [format!("--group={group}"), format!("--rank={rank}")];
        let mut command = baton(&["worker", "--coordinator", &self.internal]);
        command.args(seat);
        command
    }

    /// Waits until exactly so many workers are in `state`.
    #[track_caller]
    pub fn until(&self, count: usize, state: &str) {
        eventually(&format!("{count} workers are {state}"), || {
            let found = self.workers().into_iter().filter(|worker| worker["state"] == state);
            (found.count() == count).then_some(())
        });
    }

    /// A client of the public gRPC service.
    pub fn inference(&self) -> InferenceClient<Channel> {
        InferenceClient::new(self.channel.clone())
    }

    /// The status and body of `GET path`.
    pub fn get(&self, path: &str) -> (u16, Value) {
        http::get(&self.http, path)
    }

    /// Sends a request, written as an OpenAI body, and reads the whole reply.
    pub fn try_ask(&self, via: Via, body: &Value) -> Result<Reply, Refused> {
        match via {
            Via::Grpc => self.runtime.block_on(grpc::ask(self.inference(), body)),
            Via::Http => http::ask(&self.http, body, false),
            Via::HttpStream => http::ask(&self.http, body, true),
        }
    }

    /// The same for a request that must succeed.
    #[track_caller]
    pub fn ask(&self, via: Via, body: &Value) -> Reply {
        self.try_ask(via, body).unwrap()
    }

    /// Sends a request by gRPC, and leaves its reply unread. Dropping that cancels it.
    pub fn begin(&self, body: &Value) -> Streaming<GenerateResponse> {
        let call = self.runtime.block_on(self.inference().generate(grpc::generate_request(body)));
        call.unwrap().into_inner()
    }

    /// The next message of such a reply.
    pub fn next(&self, reply: &mut Streaming<GenerateResponse>) -> Option<GenerateResponse> {
        self.runtime.block_on(reply.message()).unwrap()
    }

    /// Asks for each in turn, so that none shares a step.
    pub fn ask_alone(&self, via: Via, bodies: &[Value]) -> Vec<Reply> {
        bodies.iter().map(|body| self.ask(via, body)).collect()
    }

    /// Asks for all at once. However fast the model is they overlap, as the workers are frozen
    /// until every request has arrived.
    pub fn ask_together(&self, via: Via, bodies: &[Value]) -> Vec<Reply> {
        self.ask_together_while(via, bodies, || {})
    }

    /// The same, and does `meanwhile` while all the requests are in the cluster.
    pub fn ask_together_while(
        &self,
        via: Via,
        bodies: &[Value],
        meanwhile: impl FnOnce(),
    ) -> Vec<Reply> {
        std::thread::scope(|scope| {
            let frozen = Frozen::new(self.each("pid"));
            let asking: Vec<_> =
                bodies.iter().map(|body| scope.spawn(|| self.ask(via, body))).collect();
            eventually("every request has arrived", || {
                assert!(!asking.iter().any(|thread| thread.is_finished()), "a request failed");
                (self.live_requests() == bodies.len()).then_some(())
            });
            meanwhile();
            drop(frozen);
            asking.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }

    /// The `workers` of `GET /v1/cluster` by role, group and rank, whichever of them joined first.
    pub fn workers(&self) -> Vec<Value> {
        let mut workers = self.get("/v1/cluster").1["workers"].as_array().unwrap().clone();
        workers.sort_by_key(|worker| {
            (worker["role"].to_string(), number(worker, "group"), number(worker, "rank"))
        });
        workers
    }

    /// One number from each of the workers.
    pub fn each(&self, field: &str) -> Vec<u32> {
        self.workers().iter().map(|worker| number(worker, field)).collect()
    }

    /// One of the counts of hand-offs.
    pub fn handoffs(&self, count: &str) -> u64 {
        self.get("/v1/cluster").1["handoffs"][count].as_u64().unwrap()
    }

    /// The `links` of `GET /v1/cluster`.
    pub fn links(&self) -> Vec<Value> {
        self.get("/v1/cluster").1["links"].as_array().unwrap().clone()
    }

    /// Waits until exactly so many links are up.
    #[track_caller]
    pub fn until_linked(&self, count: usize) {
        eventually(&format!("{count} links are up"), || {
            let up = self.links().into_iter().filter(|link| link["transport"].is_string());
            (up.count() == count).then_some(())
        });
    }

    /// One number from each worker of a role.
    pub fn each_of(&self, role: &str, field: &str) -> Vec<u32> {
        let of_role = self.workers().into_iter().filter(|worker| worker["role"] == role);
        of_role.map(|worker| number(&worker, field)).collect()
    }

    /// Waits until those numbers are as wanted.
    #[track_caller]
    pub fn until_each(&self, role: &str, field: &str, wanted: &[u32]) {
        eventually(&format!("{role} has {field} of {wanted:?}"), || {
            (self.each_of(role, field) == wanted).then_some(())
        });
    }

    /// Requests that are queued or on a worker.
    pub fn live_requests(&self) -> usize {
        let (_, status) = self.get("/v1/cluster");
        let placed = status["workers"].as_array().unwrap().iter().map(|worker| &worker["requests"]);
        placed.chain([&status["queued"]]).map(|count| count.as_u64().unwrap() as usize).sum()
    }

    /// Waits until no request is left and every page and row is free.
    #[track_caller]
    pub fn returns_to_baseline(&self) {
        let free =
            |w: &Value| w["free_pages"] == w["total_pages"] && w["free_rows"] == w["total_rows"];
        eventually("every page and row is free", || {
            (self.live_requests() == 0 && self.workers().iter().all(free)).then_some(())
        });
    }
}

fn number(worker: &Value, field: &str) -> u32 {
    worker[field].as_u64().unwrap() as u32
}

/// Processes that are stopped for as long as this lives.
struct Frozen(Vec<u32>);

impl Frozen {
    fn new(pids: Vec<u32>) -> Self {
        pids.iter().for_each(|&pid| signal(pid, Signal::STOP));
        Self(pids)
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        self.0.iter().for_each(|&pid| signal(pid, Signal::CONT));
    }
}
