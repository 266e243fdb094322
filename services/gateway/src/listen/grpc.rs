//! The gRPC port: the public service, with the standard health and reflection services beside it.

use std::sync::Arc;

use baton_proto::v1::inference_server::SERVICE_NAME;
use tokio::net::TcpListener;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use crate::error::StartError;
use crate::gateway::Gateway;

pub async fn serve(gateway: Arc<Gateway>, listener: TcpListener) -> Result<(), StartError> {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(baton_proto::INFERENCE_DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let failed = |error| StartError::listener("gRPC", error);
    let (reporter, health) = tonic_health::server::health_reporter();
    let mut serving = gateway.cluster.serving();
    let ready = serving.borrow_and_update().is_some();
    report(&reporter, ready).await;
    let follow_readiness = async {
        while serving.changed().await.is_ok() {
            let ready = serving.borrow_and_update().is_some();
            report(&reporter, ready).await;
        }
        report(&reporter, false).await;
        std::future::pending().await
    };
    let server = Server::builder()
        .add_service(crate::grpc::service(gateway))
        .add_service(health)
        .add_service(reflection().build_v1().map_err(failed)?)
        .add_service(reflection().build_v1alpha().map_err(failed)?)
        .serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true)));
    tokio::select! {
        result = server => result.map_err(|error| StartError::listener("gRPC", error)),
        never = follow_readiness => never,
    }
}

/// Sets the health of the service, and of the whole server, whose name is empty.
async fn report(reporter: &HealthReporter, ready: bool) {
    let status = if ready { ServingStatus::Serving } else { ServingStatus::NotServing };
    for name in ["", SERVICE_NAME] {
        reporter.set_service_status(name, status).await;
    }
}
