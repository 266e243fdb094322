//! A real control plane on loopback: etcd, the API server with RBAC, and the controllers that turn a
//! Deployment into pods. There is no scheduler and no node.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;

use baton_tests::{Certificate, Ended, Process, agent, eventually};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const NAMESPACE: &str = "models";
const TOKEN: &str = "administrator";
/// Kinds that the chart may use, and that others define.
const KINDS: [(&str, &str); 2] =
    [("leaderworkerset.x-k8s.io", "LeaderWorkerSet"), ("monitoring.coreos.com", "ServiceMonitor")];

pub struct Server {
    agent: ureq::Agent,
    url: String,
    certificate: Certificate,
    config: PathBuf,
    pub api: Process,
    others: Vec<Process>,
    _folder: TempDir,
}

/// These programs cannot take port 0 and say what they got.
fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

fn spawn(program: &str, options: &str) -> Process {
    Process::spawn(Command::new(program).args(options.split_whitespace()))
}

impl Server {
    pub fn start() -> Self {
        let (folder, certificate) = (TempDir::new().unwrap(), Certificate::default());
        let (at, chain, key) = (folder.path().display(), certificate.chain(), certificate.key());
        let (chain, key, port) = (chain.display(), key.display(), free_port());
        let [store, peers] = [(); 2].map(|()| format!("http://127.0.0.1:{}", free_port()));
        let etcd = format!(
            "--data-dir={at}/etcd --listen-client-urls={store} --advertise-client-urls={store}
             --listen-peer-urls={peers} --initial-advertise-peer-urls={peers}
             --initial-cluster=default={peers}"
        );
        std::fs::write(folder.path().join("tokens"), format!("{TOKEN},a,a,system:masters"))
            .unwrap();
        let api = format!(
            "--etcd-servers={store} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
             --secure-port={port} --tls-cert-file={chain} --tls-private-key-file={key}
             --token-auth-file={at}/tokens --authorization-mode=RBAC --endpoint-reconciler-type=none
             --service-account-key-file={chain} --service-account-signing-key-file={key}
             --service-account-issuer=test --service-cluster-ip-range=10.0.0.0/24"
        );
        let mut server = Self {
            agent: agent(Some(&certificate)),
            url: format!("https://127.0.0.1:{port}"),
            config: folder.path().join("config"),
            others: vec![spawn("etcd", &etcd)],
            api: spawn("kube-apiserver", &api),
            certificate,
            _folder: folder,
        };
        server.write_config(&server.config, TOKEN);
        eventually("the API server is ready", || {
            assert!(!server.api.has_ended());
            server.try_send("GET", "/readyz", &Value::Null).ok()
        });
        let controllers = format!(
            "--kubeconfig={} --secure-port=0 --leader-elect=false
             --controllers=deployment-controller,replicaset-controller,serviceaccount-controller",
            server.config.display()
        );
        server.others.push(spawn("kube-controller-manager", &controllers));
        let labels = json!({ "pod-security.kubernetes.io/enforce": "restricted" });
        let namespace = json!({ "metadata": { "name": NAMESPACE, "labels": labels } });
        server.send("POST", "/api/v1/namespaces", &namespace);
        KINDS.iter().for_each(|(group, kind)| server.define(group, kind));
        eventually("the controllers run", || server.list("api/v1", "serviceaccounts").pop());
        server
    }

    /// Its objects are not checked, as its real schema is not at hand.
    fn define(&self, group: &str, kind: &str) {
        let plural = kind.to_lowercase() + "s";
        let schema = json!({ "type": "object", "x-kubernetes-preserve-unknown-fields": true });
        let version = json!({ "name": "v1", "served": true, "storage": true, "schema": { "openAPIV3Schema": schema } });
        let definition = json!({
            "metadata": { "name": format!("{plural}.{group}") },
            "spec": {
                "group": group, "scope": "Namespaced", "versions": [version],
                "names": { "kind": kind, "plural": plural },
            },
        });
        self.send("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", &definition);
    }

    /// Writes a kubeconfig for whoever has `token`.
    pub fn write_config(&self, path: &Path, token: &str) {
        let cluster =
            json!({ "server": self.url, "certificate-authority": self.certificate.chain() });
        let context = json!({ "cluster": "it", "user": "it", "namespace": NAMESPACE });
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "it",
            "clusters": [{ "name": "it", "cluster": cluster }],
            "users": [{ "name": "it", "user": { "token": token } }],
            "contexts": [{ "name": "it", "context": context }],
        });
        std::fs::write(path, config.to_string()).unwrap();
    }

    pub fn try_send(&self, method: &str, path: &str, body: &Value) -> Result<Value, String> {
        let kind =
            if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let call = ureq::http::Request::builder().method(method).uri(self.url.clone() + path);
        let call =
            call.header("authorization", format!("Bearer {TOKEN}")).header("content-type", kind);
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let reply = self.agent.run(call.body(body).unwrap()).map_err(|error| error.to_string())?;
        let (status, text) = (reply.status(), reply.into_body().read_to_string());
        let text = text.map_err(|error| error.to_string())?;
        if status.is_success() {
            Ok(serde_json::from_str(&text).unwrap_or_default())
        } else {
            Err(text)
        }
    }

    #[track_caller]
    pub fn send(&self, method: &str, path: &str, body: &Value) -> Value {
        self.try_send(method, path, body).unwrap()
    }

    /// Reads what has the path `rest` within the namespace.
    #[track_caller]
    pub fn get(&self, api: &str, rest: &str) -> Value {
        self.send("GET", &path(api, rest), &Value::Null)
    }

    pub fn list(&self, api: &str, kind: &str) -> Vec<Value> {
        self.get(api, kind)["items"].as_array().unwrap().clone()
    }

    /// Runs `helm` as the administrator.
    pub fn helm(&self, arguments: &[&str]) -> Ended {
        let mut command = Command::new("helm");
        command.env("KUBECONFIG", &self.config).env("HOME", self.config.parent().unwrap());
        Process::run(command.args(arguments), "")
    }

    /// A value of a Secret, decoded.
    pub fn secret(&self, name: &str, key: &str) -> Option<String> {
        let secret = self.get("api/v1", &format!("secrets/{name}"));
        let decoded = Process::run(Command::new("base64").arg("-d"), secret["data"][key].as_str()?);
        Some(decoded.stdout.trim_end().into())
    }
}

pub fn path(api: &str, rest: &str) -> String {
    format!("/{api}/namespaces/{NAMESPACE}/{rest}")
}
