//! A prefill worker as seen by one that pulls from it. Every connection names the incarnation that
//! the coordinator gave, so none can reach a later process at the same address.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use baton_model::{Page, PageStore, Span};
use baton_proto::MAX_CLUSTER_MESSAGE;
use baton_proto::v1::cluster::lender_client::LenderClient;
use baton_proto::v1::cluster::{Lease, Peer};
use hyper_util::rt::TokioIo;
use tokio::time::timeout;
use tonic::transport::{Channel, Endpoint};

use super::explain;
use super::job::{STOPPED, Stop};
use crate::mesh::{Key, call_for_pages};

/// HTTP/2's sizes, raised so that pages never wait for an acknowledgement.
const WINDOW_BYTES: u32 = 16 << 20;
const FRAME_BYTES: u32 = 1 << 20;

pub type Client = LenderClient<Channel>;

/// Makes the client's connection, and proves it.
pub async fn greet(mut client: Client) -> Result<Client, String> {
    client.check(Lease::default()).await.map_err(explain)?;
    Ok(client)
}

/// The far end, and what is pulled from it into which store.
#[derive(Clone)]
pub struct Far {
    pub peer: Arc<Peer>,
    key: Key,
    /// A connection on which no call waits behind pages.
    pub control: Client,
    pub heads: Range<usize>,
    pub patience: Duration,
    pub store: Arc<dyn PageStore>,
    /// This worker's.
    pub rank: u32,
}

fn client(peer: Arc<Peer>, key: Key) -> Client {
    let dial = tower::service_fn(move |_| {
        let peer = peer.clone();
        async move { call_for_pages(&peer.address, key, peer.incarnation).await.map(TokioIo::new) }
    });
    let endpoint = Endpoint::from_static("http://lender")
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES);
    LenderClient::new(endpoint.connect_with_connector_lazy(dial))
        .max_decoding_message_size(MAX_CLUSTER_MESSAGE)
}

impl Far {
    pub fn new(peer: Peer, key: Key, store: Arc<dyn PageStore>, rank: u32) -> Self {
        let (heads, patience) =
            (peer.heads.unwrap_or_default().into(), Duration::from_millis(peer.patience_ms));
        let peer = Arc::new(peer);
        Self { control: client(peer.clone(), key), peer, key, heads, patience, store, rank }
    }

    /// A connection of its own, made at its first call.
    pub fn client(&self) -> Client {
        client(self.peer.clone(), self.key)
    }

    /// Bytes that are pulled of each page.
    pub fn page_bytes(&self) -> usize {
        super::page_bytes(self.store.as_ref(), &self.heads)
    }

    pub fn span<'a>(&self, pages: &'a [Page]) -> Span<'a> {
        Span { pages, heads: self.heads.clone() }
    }

    /// Waits for the peer, within its patience. `work` must be safe to drop.
    pub async fn wait<T>(&self, stop: &Stop, work: impl Future<Output = T>) -> Result<T, String> {
        tokio::select! {
            biased;
            () = stop.wait() => Err(STOPPED.into()),
            done = timeout(self.patience, work) => done.map_err(|_| format!("no progress in {:?}", self.patience)),
        }
    }
}
