//! The body of `GET /metrics`. `requests` counts replies as they stream, and `cluster` restates the
//! coordinator's status at each scrape.
//!
//! Where vLLM has the metric, the name is its name with `baton_` for `vllm:`, as Prometheus keeps
//! colons for recording rules. No label's value comes from a request.

mod cluster;
mod requests;

use baton_coordinator::Status;
use prometheus::core::Collector;
use prometheus::{Registry, TextEncoder};

pub use requests::{Meter, Requests};

/// Every metric, in Prometheus's text format.
pub fn render(requests: &Requests, status: &Status) -> String {
    let mut families = requests.gather();
    families.extend(cluster::sheet(status).0.gather());
    TextEncoder.encode_to_string(&families).expect("no gathered family is empty")
}

/// A set of metrics, which all get the prefix and the model's name.
struct Sheet(Registry);

impl Sheet {
    fn new(model: &str) -> Self {
        let labels = [("model_name".into(), model.into())].into();
        Self(Registry::new_custom(Some("baton".into()), Some(labels)).expect("it has a prefix"))
    }

    fn add<M: Collector + Clone + 'static>(&self, metric: prometheus::Result<M>) -> M {
        let metric = metric.expect("its name and labels are well formed");
        self.0.register(Box::new(metric.clone())).expect("its name is new");
        metric
    }
}
