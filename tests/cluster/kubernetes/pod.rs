//! What a kubelet would do for one pod, with its container as a local process: the same arguments,
//! variables, probes, restarts and way of stopping. Only addresses and mounted paths are changed.

use std::collections::HashMap;
use std::process::Command;
use std::time::{Duration, Instant};

use baton_tests::{Process, Signal, baton, signal};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::server::{Server, path};

/// A container's ports by name, and the labels under which `baton` prints where they are.
const LABELS: [(&str, &str); 4] =
    [("probes", "Probes"), ("http", "HTTP"), ("grpc", "gRPC"), ("internal", "Internal")];

pub struct Pod {
    pub object: Value,
    pub process: Process,
    pub ports: HashMap<&'static str, String>,
    pub ready: bool,
    pub restarts: u32,
    /// When it was deleted, and whether it has had its SIGTERM.
    pub deleted: Option<(Instant, bool)>,
    command: Command,
    started: bool,
    /// When its readiness probe last passed.
    passed: Instant,
    _home: TempDir,
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text"))
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn seconds(value: &Value) -> Duration {
    Duration::from_secs(value.as_u64().unwrap_or(0))
}

impl Pod {
    /// `services` gives the address that stands for each `name:port`.
    pub fn start(object: Value, server: &Server, services: &HashMap<String, String>) -> Self {
        let (spec, home) = (&object["spec"], TempDir::new().unwrap());
        let container = &spec["containers"][0];
        let mut command = baton(&[]);
        command.env_clear().env("HOME", home.path());
        let mut changes = services.clone();
        for variable in items(&container["env"]) {
            let Some(value) = value_of(variable, &object, server) else { continue };
            command.env(text(&variable["name"]), &value);
            changes.insert(format!("$({})", text(&variable["name"])), value);
        }
        for port in items(&container["ports"]) {
            changes.insert(format!("0.0.0.0:{}", port["containerPort"]), "127.0.0.1:0".into());
        }
        for mount in items(&container["volumeMounts"]) {
            let volume = items(&spec["volumes"]).find(|it| it["name"] == mount["name"]).unwrap();
            let Some(secret) = volume["secret"]["secretName"].as_str() else { continue };
            for key in server.get("api/v1", &format!("secrets/{secret}"))["data"]
                .as_object()
                .unwrap()
                .keys()
            {
                std::fs::write(home.path().join(key), server.secret(secret, key).unwrap()).unwrap();
            }
            changes.insert(text(&mount["mountPath"]).into(), home.path().display().to_string());
        }
        if spec["automountServiceAccountToken"] != false {
            let account = format!("serviceaccounts/{}/token", text(&spec["serviceAccountName"]));
            let token = server.send("POST", &path("api/v1", &account), &json!({ "spec": {} }));
            server.write_config(&home.path().join("config"), text(&token["status"]["token"]));
            command.env("KUBECONFIG", home.path().join("config"));
        }
        for argument in items(&container["args"]) {
            let change =
                |argument: String, (from, to): (&String, &String)| argument.replace(from, to);
            let argument = changes.iter().fold(text(argument).into(), change);
            assert!(
                !argument.contains("0.0.0.0") && !argument.contains("-internal:"),
                "{argument}"
            );
            command.arg(argument);
        }
        let (process, ports) = run(&mut command, container);
        let (ready, started, passed) = (false, false, Instant::now());
        Self {
            object,
            process,
            ports,
            ready,
            restarts: 0,
            deleted: None,
            command,
            started,
            passed,
            _home: home,
        }
    }

    pub fn name(&self) -> &str {
        text(&self.object["metadata"]["name"])
    }

    fn container(&self) -> &Value {
        &self.object["spec"]["containers"][0]
    }

    fn passes(&self, probe: &str) -> bool {
        let get = &self.container()[probe]["httpGet"];
        let url = format!("http://{}{}", self.ports[text(&get["port"])], text(&get["path"]));
        let limit = seconds(&self.container()[probe]["timeoutSeconds"]);
        let call = baton_tests::agent(None).get(url).config().timeout_global(Some(limit));
        call.build().call().is_ok_and(|reply| reply.status().is_success())
    }

    /// Does what is due. False once it has been deleted and has exited.
    pub fn tend(&mut self, server: &Server) -> bool {
        let was_ready = self.ready;
        if let Some((since, signalled)) = self.deleted {
            let grace = seconds(&self.object["spec"]["terminationGracePeriodSeconds"]);
            assert!(since.elapsed() < grace, "{} outlasts its grace period", self.name());
            let sleep = seconds(&self.container()["lifecycle"]["preStop"]["sleep"]["seconds"]);
            if self.process.has_ended() {
                let ended = self.process.wait();
                assert!(ended.status.success(), "{ended:#?}");
                return false;
            } else if !signalled && since.elapsed() >= sleep {
                signal(self.process.pid(), Signal::TERM);
                self.deleted = Some((since, true));
            }
            return true;
        } else if self.process.has_ended() {
            (self.process, self.ports) =
                run(&mut self.command, &self.object["spec"]["containers"][0]);
            (self.ready, self.started, self.restarts) = (false, false, self.restarts + 1);
        }
        self.started = self.started || self.passes("startupProbe");
        let probe = &self.container()["readinessProbe"];
        let patience =
            seconds(&probe["periodSeconds"]) * probe["failureThreshold"].as_u64().unwrap() as u32;
        if self.started && self.passes("readinessProbe") {
            assert!(was_ready || self.passes("livenessProbe"), "{} is not live", self.name());
            (self.ready, self.passed) = (true, Instant::now());
        } else if self.passed.elapsed() > patience {
            self.ready = false;
        }
        if self.ready != was_ready {
            let ready =
                json!({ "type": "Ready", "status": if self.ready { "True" } else { "False" } });
            let status = json!({ "status": { "phase": "Running", "conditions": [ready] } });
            // It may just have been deleted.
            drop(server.try_send(
                "PATCH",
                &path("api/v1", &format!("pods/{}/status", self.name())),
                &status,
            ));
        }
        true
    }
}

fn run(command: &mut Command, container: &Value) -> (Process, HashMap<&'static str, String>) {
    let mut process = Process::spawn(command);
    let declared = |(name, _): &(&str, _)| items(&container["ports"]).any(|it| it["name"] == *name);
    let address = |(name, label)| (name, process.printed(label).rsplit('/').next().unwrap().into());
    let ports = LABELS.into_iter().filter(declared).map(address).collect();
    (process, ports)
}

fn value_of(variable: &Value, pod: &Value, server: &Server) -> Option<String> {
    let (field, secret) =
        (&variable["valueFrom"]["fieldRef"], &variable["valueFrom"]["secretKeyRef"]);
    if secret.is_object() {
        let value = server.secret(text(&secret["name"]), text(&secret["key"]));
        assert!(value.is_some() || secret["optional"] == true, "{secret} is missing");
        return value;
    }
    let value = match field["fieldPath"].as_str() {
        None => text(&variable["value"]),
        Some("status.podIP") => "127.0.0.1",
        Some("metadata.name") => text(&pod["metadata"]["name"]),
        Some(label) => text(&pod["metadata"]["labels"][label.split('\'').nth(1).unwrap()]),
    };
    Some(value.into())
}
