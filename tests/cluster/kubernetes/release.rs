//! The chart, installed with a seeded model on the CPU, and clients that reach it through its Service.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use baton_tests::{Caller, Certificate, Ended, Folder, Seeded, Via, eventually};
use serde_json::{Value, json};

use super::node::Node;
use super::pod::{Pod, text};
use super::server::{Server, path};
use crate::chaos::{Ending, requests};
use crate::handoff::alone;

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/helm");
const CLIENTS: usize = 6;

pub struct Release {
    pub node: Node,
    pub server: Server,
    /// Requests, each with the tokens that it gets from one undisturbed worker.
    cases: Vec<(Value, Vec<u32>)>,
    pub certificate: Option<Certificate>,
    _folder: Folder,
}

impl Release {
    /// Installs the values file of `layout` with more `values`, and waits until all is ready.
    /// Its pods still ask for GPUs, as the last `--device` wins.
    pub fn install(layout: &str, values: &str, certificate: Option<Certificate>) -> Self {
        let (server, folder) = (Server::start(), Folder::of(Seeded::GraniteMoe));
        let mut values = format!(
            "model={},worker.options.device=cpu,shutdown.preStopSeconds=1,{values}",
            folder.path()
        );
        if let Some(certificate) = &certificate {
            let [chain, key] = [certificate.chain(), certificate.key()]
                .map(|file| std::fs::read_to_string(file).unwrap());
            let data = json!({ "tls.crt": chain, "tls.key": key });
            let secret = json!({ "metadata": { "name": "tls" }, "type": "kubernetes.io/tls", "stringData": data });
            server.send("POST", &path("api/v1", "secrets"), &secret);
            values += ",secrets.tls=tls";
        }
        let file = format!("{CHART}/layouts/{layout}.yaml");
        succeeded(server.helm(&["install", "baton", CHART, "-f", &file, "--set", &values]));
        make_pods_of_sets(&server);
        let requests = requests(&mut fastrand::Rng::with_seed(1));
        let expected = alone(&folder, &requests).into_iter().map(|reply| reply.ids);
        let cases = requests.into_iter().zip(expected).collect();
        let mut release =
            Self { node: Node::new(&server), server, cases, certificate, _folder: folder };
        release.settle();
        release
    }

    pub fn try_upgrade(&self, values: &str) -> Ended {
        self.server.helm(&["upgrade", "baton", CHART, "--reuse-values", "--set", values])
    }

    /// Changes values, and waits until the last old pod has gone.
    pub fn upgrade(&mut self, values: &str) {
        succeeded(self.try_upgrade(values));
        self.settle();
    }

    /// Runs the node until `done`.
    #[track_caller]
    pub fn until(&mut self, what: &str, mut done: impl FnMut(&mut Self) -> bool) {
        eventually(what, || {
            self.node.tend(&self.server);
            std::thread::sleep(Duration::from_millis(100));
            done(self).then_some(())
        });
    }

    pub fn settle(&mut self) {
        let is_rolled = |it: &Value| {
            let status = &it["status"];
            status["observedGeneration"] == it["metadata"]["generation"]
                && ["replicas", "updatedReplicas", "readyReplicas"]
                    .iter()
                    .all(|count| status[count] == it["spec"]["replicas"])
        };
        self.until("every pod is new and ready", |it| {
            it.server.list("apis/apps/v1", "deployments").iter().all(is_rolled) && {
                it.node.tend(&it.server);
                it.node.pods.iter().all(|pod| pod.ready && pod.deleted.is_none())
            }
        });
    }

    pub fn lease(&self) -> Value {
        self.server.get("apis/coordination.k8s.io/v1", "leases/baton")["spec"].take()
    }

    pub fn leader(&self) -> &Pod {
        let holder = self.lease()["holderIdentity"].take();
        let holds = |pod: &&Pod| pod.ports.get("internal").is_some_and(|own| holder == **own);
        self.node.pods.iter().find(holds).unwrap()
    }

    pub fn standby(&self) -> &Pod {
        let leader = self.leader().name();
        self.node
            .pods
            .iter()
            .find(|it| it.ports.contains_key("http") && it.name() != leader)
            .unwrap()
    }

    /// A client of one coordinator, or else of the Service.
    pub fn caller(&self, pod: Option<&Pod>) -> Caller {
        let [http, grpc] = match pod {
            Some(pod) => ["http", "grpc"].map(|port| &pod.ports[port]),
            None => ["baton:8000", "baton:50051"].map(|port| &self.node.addresses[port]),
        };
        Caller::new(
            http,
            grpc,
            &self.server.secret("baton", "api-key").unwrap(),
            self.certificate.as_ref(),
        )
    }

    /// One field of each worker in the leader's status, in order.
    pub fn each(&self, field: &str) -> Vec<u64> {
        let (_, status) = self.caller(Some(self.leader())).send("GET", "/v1/cluster").unwrap();
        let status: Value = serde_json::from_str(&status).unwrap();
        let workers = status["workers"].as_array().unwrap().iter();
        let mut values: Vec<_> = workers.map(|worker| worker[field].as_u64().unwrap()).collect();
        values.sort_unstable();
        values
    }

    /// Does `change` while each of `callers` asks without a pause. No request may fail or differ.
    pub fn under_load_of(&mut self, callers: &[Caller], change: impl FnOnce(&mut Self)) {
        let (cases, over) = (self.cases.clone(), AtomicBool::new(false));
        let replies: Vec<_> = callers.iter().map(|_| AtomicUsize::new(0)).collect();
        let client = |index: usize| {
            for (request, expected) in
                cases.iter().cycle().skip(index).take_while(|_| !over.load(Relaxed))
            {
                let via = Via::ALL[index % 3];
                let tokens = callers[index].tokens(via, request);
                assert_eq!(&tokens.unwrap_or_else(|error| panic!("{via:?}: {error:?}")), expected);
                replies[index].fetch_add(1, Relaxed);
            }
        };
        let counts = || replies.iter().map(|count| count.load(Relaxed));
        std::thread::scope(|scope| {
            let _ending = Ending(&over);
            let clients: Vec<_> =
                (0..callers.len()).map(|at| scope.spawn(move || client(at))).collect();
            let get_on = |release: &mut Self| {
                let before: Vec<_> = counts().collect();
                release.until("every client gets on", |_| {
                    assert!(!clients.iter().any(|client| client.is_finished()), "a client failed");
                    counts().zip(&before).all(|(now, &before)| now > before + 1)
                });
            };
            get_on(self);
            change(self);
            get_on(self);
        });
        println!("{} replies", counts().sum::<usize>());
    }

    /// The same with clients of the Service.
    pub fn under_load(&mut self, change: impl FnOnce(&mut Self)) {
        self.under_load_of(&[(); CLIENTS].map(|()| self.caller(None)), change);
    }
}

#[track_caller]
fn succeeded(ended: Ended) {
    assert!(ended.status.success(), "{ended:#?}");
}

/// Does as much of the LeaderWorkerSet controller's work as a first start needs.
fn make_pods_of_sets(server: &Server) {
    for set in server.list("apis/leaderworkerset.x-k8s.io/v1", "leaderworkersets") {
        let (name, group) = (text(&set["metadata"]["name"]), &set["spec"]["leaderWorkerTemplate"]);
        for host in 0..group["size"].as_u64().unwrap() {
            let mut pod = group["workerTemplate"].clone();
            pod["metadata"]["name"] = format!("{name}-0-{host}").into();
            let labels = &mut pod["metadata"]["labels"];
            labels["leaderworkerset.sigs.k8s.io/group-key"] = "0f3a".into();
            labels["leaderworkerset.sigs.k8s.io/worker-index"] = host.to_string().into();
            server.send("POST", &path("api/v1", "pods"), &pod);
        }
    }
}
