//! The export of requests' spans over OTLP, as the standard `OTEL_*` variables direct.

use std::env;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use baton_coordinator::TRACE_TARGET;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::SpanExporter;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing::level_filters::LevelFilter;
use tracing::{Level, Metadata};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::{Layer, Registry};

const ENDPOINTS: [&str; 2] = ["OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"];
const PROTOCOLS: [&str; 2] = ["OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"];
/// The longest that an exit waits for the collector.
const LAST_EXPORT: Duration = Duration::from_secs(2);

/// An exporter, which sends from a thread of its own and through the runtime that started it.
pub struct Traces(SdkTracerProvider);

impl Traces {
    /// None unless an endpoint is set.
    pub fn start() -> Result<Option<Self>> {
        let is_set = |name: &str| env::var_os(name).is_some_and(|value| !value.is_empty());
        let disabled =
            env::var("OTEL_SDK_DISABLED").is_ok_and(|it| it.eq_ignore_ascii_case("true"));
        if disabled || !ENDPOINTS.into_iter().any(is_set) {
            return Ok(None);
        }
        if let Some(name) = PROTOCOLS.into_iter().find(|name| is_set(name))
            && env::var(name).as_deref() != Ok("grpc")
        {
            bail!(
                "traces are sent only by gRPC; set {name} to grpc, with the collector's gRPC port"
            );
        }
        let exporter = SpanExporter::builder().with_tonic().build();
        let exporter = exporter.context("cannot export traces as the OTEL_* variables ask")?;
        let mut resource = Resource::builder();
        let name = Resource::builder().build().get(&"service.name".into());
        if name.is_none_or(|name| name.as_str().starts_with("unknown_service")) {
            resource = resource.with_service_name("baton");
        }
        opentelemetry::global::set_text_map_propagator(TraceContextPropagator::new());
        let provider = SdkTracerProvider::builder().with_resource(resource.build());
        Ok(Some(Self(provider.with_batch_exporter(exporter).build())))
    }

    /// Takes requests' spans, and the coordinator's events in them, whatever `--log` says.
    pub fn layer(&self) -> impl Layer<Registry> + use<> {
        let wanted = |it: &Metadata| match it.is_span() {
            true => it.target() == TRACE_TARGET,
            false => it.target().starts_with("baton_coordinator") && *it.level() <= Level::DEBUG,
        };
        tracing_opentelemetry::layer()
            .with_tracer(self.0.tracer("baton"))
            .with_location(false)
            .with_target(false)
            .with_threads(false)
            .with_tracked_inactivity(false)
            .with_filter(filter_fn(wanted).with_max_level_hint(LevelFilter::DEBUG))
    }

    /// Sends the spans that are left.
    pub fn finish(self) {
        if let Err(error) = self.0.shutdown_with_timeout(LAST_EXPORT) {
            tracing::warn!("the last spans were not exported: {error}");
        }
    }
}
