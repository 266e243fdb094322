//! The task that carries out each change of office, and on a standby keeps its call to the leader.

use std::time::Duration;

use baton_proto::v1::cluster::coordinator_client::CoordinatorClient;
use baton_proto::v1::cluster::{Leader, Order};
use baton_proto::{CLUSTER_PROTOCOL, MAX_CLUSTER_MESSAGE, SECRET_KEY};
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::metadata::MetadataValue;

use crate::actor::{Command, ORDERS};
use crate::cluster::LEADER;
use crate::{Office, Settings};

/// The longest that the leader may be silent.
const PATIENCE: Duration = Duration::from_secs(4);
const RETRY: Duration = Duration::from_millis(100);

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Takes each `wanted` office, and shows it in `held` once the actor is sure to hear of it first.
pub async fn hold(
    settings: Settings,
    mut wanted: watch::Receiver<Office>,
    held: watch::Sender<Office>,
    mailbox: mpsc::Sender<Command>,
) {
    let mut office = settings.office.clone();
    loop {
        let keep = async {
            match &office {
                Office::Standby { leader: Some(leader) } => keep(leader, &settings, &mailbox).await,
                _ => std::future::pending().await,
            }
        };
        tokio::select! {
            Ok(()) = wanted.changed() => {}
            () = keep => {}
        }
        office = wanted.borrow_and_update().clone();
        if mailbox.send(Command::Appoint(office.clone())).await.is_err() {
            return;
        }
        held.send_replace(office.clone());
    }
}

/// Follows the leader, and calls again whenever that ends.
async fn keep(leader: &str, settings: &Settings, mailbox: &mpsc::Sender<Command>) {
    let mut told = String::new();
    loop {
        let Err(cause) = follow(leader, settings, mailbox).await;
        if std::mem::replace(&mut told, cause.to_string()) != told {
            tracing::warn!("cannot follow the leader at {leader}: {told}");
        }
        drop(mailbox.send(Command::Leave(LEADER)).await);
        sleep(RETRY).await;
    }
}

async fn follow(
    leader: &str,
    settings: &Settings,
    mailbox: &mpsc::Sender<Command>,
) -> Result<std::convert::Infallible, Failure> {
    let (orders, outbox) = mpsc::channel::<Result<Order, _>>(ORDERS);
    let mut request = tonic::Request::new(ReceiverStream::new(outbox).map_while(Result::ok));
    if let Some(secret) = &settings.secret {
        request.metadata_mut().insert_bin(SECRET_KEY, MetadataValue::from_bytes(secret.as_bytes()));
    }
    let call = async {
        let client = CoordinatorClient::connect(format!("http://{leader}")).await?;
        let reply = client.max_decoding_message_size(MAX_CLUSTER_MESSAGE).follow(request).await;
        Ok::<_, Failure>(reply.map_err(said)?.into_inner())
    };
    let mut stream = timeout(PATIENCE, call).await.or(Err("it does not answer"))??;
    mailbox.send(Command::Follow(orders)).await.or(Err("this coordinator has stopped"))?;
    loop {
        let news = timeout(PATIENCE, stream.message()).await.or(Err("it has gone silent"))?;
        let mut news = news.map_err(said)?.ok_or("it no longer leads")?;
        let status = news.leader.take().map(|leader| read(leader, settings)).transpose()?;
        mailbox.send(Command::News(news, status)).await.or(Err("this coordinator has stopped"))?;
    }
}

/// The leader's status, if its tokens mean what this coordinator's do.
fn read(leader: Leader, settings: &Settings) -> Result<Box<crate::Status>, Failure> {
    let Leader { protocol, source, status } = leader;
    if protocol != CLUSTER_PROTOCOL {
        return Err(format!("it speaks protocol {protocol}, this one {CLUSTER_PROTOCOL}").into());
    } else if source != settings.source {
        return Err(format!("it serves {source}, this one {}", settings.source).into());
    }
    Ok(serde_json::from_str(&status)?)
}

fn said(status: tonic::Status) -> String {
    status.message().into()
}
