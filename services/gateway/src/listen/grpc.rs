//! The gRPC port: the public service, with the standard health and reflection services beside it.

use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;

use baton_proto::v1::inference_server::SERVICE_NAME;
use futures::StreamExt;
use tokio::net::TcpListener;
use tonic::Status;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use super::{Terms, accept, keys};
use crate::error::StartError;
use crate::gateway::Gateway;

/// The service, and the whole server.
const NAMES: [&str; 2] = [SERVICE_NAME, ""];

pub async fn serve(
    gateway: Arc<Gateway>,
    listener: TcpListener,
    Terms { keys, tls, drain }: &Terms,
) -> Result<(), StartError> {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(baton_proto::INFERENCE_DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let failed = |error| StartError::listener("gRPC", error);
    let (mut reporter, health) = tonic_health::server::health_reporter();
    let mut serving = gateway.cluster.serving();
    let ready = serving.borrow_and_update().is_some();
    report(&reporter, ready).await;
    let follow_readiness = async {
        while let Some(Ok(())) = drain.run_until_cancelled(serving.changed()).await {
            let ready = serving.borrow_and_update().is_some();
            report(&reporter, ready).await;
        }
        report(&reporter, false).await;
        drain.cancelled().await;
        // This ends the calls that watch it, which would hold the drain up.
        for name in NAMES {
            reporter.clear_service_status(name).await;
        }
        pending().await
    };
    let closed = crate::grpc::service(gateway)
        .add_service(reflection().build_v1().map_err(failed)?)
        .add_service(reflection().build_v1alpha().map_err(failed)?);
    let closed = keys::guard(closed.into_axum_router(), keys, |why| Status::from(why).into_http());
    let server = Server::builder().add_routes(Routes::from(closed).add_service(health));
    // When the port closes, each client is told to make no more calls on its connection.
    let plain = accept::heard(accept::plain(listener, drain), drain.clone());
    let server = async {
        match tls {
            Some(tls) => {
                let secured = tls.secure(plain, "h2").map(Ok::<_, Infallible>);
                server.serve_with_incoming_shutdown(secured, pending()).await
            }
            None => {
                server.serve_with_incoming_shutdown(plain.map(Ok::<_, Infallible>), pending()).await
            }
        }
    };
    tokio::select! {
        result = server => result.map_err(|error| StartError::listener("gRPC", error)),
        never = follow_readiness => never,
    }
}

async fn report(reporter: &HealthReporter, ready: bool) {
    let status = if ready { ServingStatus::Serving } else { ServingStatus::NotServing };
    for name in NAMES {
        reporter.set_service_status(name, status).await;
    }
}
