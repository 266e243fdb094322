//! Runs the pods that the API server has, and stands in for each Service with a proxy that gives
//! connections to its endpoints in turn.

use std::collections::HashMap;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use serde_json::Value;

use super::pod::{Pod, items, text};
use super::server::Server;

type Endpoints = Arc<Mutex<Vec<String>>>;

pub struct Node {
    pub pods: Vec<Pod>,
    /// The proxy's address for each `name:port`.
    pub addresses: HashMap<String, String>,
    /// Each Service, with the name of one target port and that port's endpoints.
    proxies: Vec<(Value, String, Endpoints)>,
}

impl Node {
    pub fn new(server: &Server) -> Self {
        let (mut addresses, mut proxies) = (HashMap::new(), Vec::new());
        for service in server.list("api/v1", "services") {
            for port in items(&service["spec"]["ports"]) {
                let (name, endpoints) = (text(&service["metadata"]["name"]), Endpoints::default());
                addresses.insert(format!("{name}:{}", port["port"]), proxy(endpoints.clone()));
                proxies.push((service.clone(), text(&port["targetPort"]).into(), endpoints));
            }
        }
        Self { pods: Vec::new(), addresses, proxies }
    }

    /// Brings processes and endpoints up to what the API server has.
    pub fn tend(&mut self, server: &Server) {
        let wanted = server.list("api/v1", "pods");
        let is = |pod: &Pod, object: &Value| object["metadata"]["name"] == pod.name();
        for pod in &mut self.pods {
            // A pod that no node has taken is deleted at once.
            if !wanted.iter().any(|object| is(pod, object)) {
                pod.deleted.get_or_insert((Instant::now(), false));
            }
        }
        self.route();
        for object in wanted {
            if !self.pods.iter().any(|pod| is(pod, &object)) {
                self.pods.push(Pod::start(object, server, &self.addresses));
            }
        }
        self.pods.retain_mut(|pod| pod.tend(server));
        self.route();
    }

    fn route(&self) {
        for (service, port, endpoints) in &self.proxies {
            let spec = &service["spec"];
            let serves = |pod: &&Pod| {
                let mut selector = spec["selector"].as_object().unwrap().iter();
                selector.all(|(key, value)| pod.object["metadata"]["labels"][key] == *value)
                    && (spec["publishNotReadyAddresses"] == true
                        || pod.ready && pod.deleted.is_none())
            };
            let addresses = self.pods.iter().filter(serves).map(|pod| pod.ports[&**port].clone());
            *endpoints.lock().unwrap() = addresses.collect();
        }
    }
}

fn proxy(endpoints: Endpoints) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for (turn, near) in listener.incoming().flatten().enumerate() {
            let endpoints = endpoints.lock().unwrap().clone();
            let chosen = endpoints.get(turn % endpoints.len().max(1));
            let Some(far) = chosen.and_then(|far| TcpStream::connect(far).ok()) else { continue };
            for (from, to) in [(&near, &far), (&far, &near)] {
                let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                drop(to.set_nodelay(true));
                std::thread::spawn(move || {
                    drop(std::io::copy(&mut from, &mut to));
                    drop(to.shutdown(Shutdown::Write));
                });
            }
        }
    });
    address
}
