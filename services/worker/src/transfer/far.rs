//! A prefill worker as seen by one that pulls from it. Every connection names the incarnation that
//! the coordinator gave, so none can reach a later process at the same address.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use baton_model::{Page, PageStore, Span};
use baton_proto::MAX_CLUSTER_MESSAGE;
use baton_proto::v1::cluster::lender_client::LenderClient;
use baton_proto::v1::cluster::{self, Lease, Peer};
use hyper_util::rt::TokioIo;
use tokio::time::timeout;
use tonic::transport::{Channel, Endpoint};

use super::job::{STOPPED, Stop};
use super::{Stock, explain};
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
    /// Whether it is the store of recurrent states.
    pub state: bool,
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
    /// One for each store from which heads are pulled, or else one that only checks leases. `None` if
    /// this worker has no such stores.
    pub fn all(peer: &Peer, key: Key, stock: &Stock) -> Option<Vec<Self>> {
        let (peer, patience) = (Arc::new(peer.clone()), Duration::from_millis(peer.patience_ms));
        let mut wanted = vec![(false, peer.heads), (true, peer.state_heads)];
        wanted.retain(|(_, heads)| heads.is_some_and(|heads| heads.start < heads.end));
        if wanted.is_empty() {
            wanted.push((false, None));
        }
        let far = |(state, heads): (bool, Option<cluster::Heads>)| {
            Some(Self {
                control: client(peer.clone(), key),
                peer: peer.clone(),
                key,
                state,
                heads: heads.unwrap_or_default().into(),
                patience,
                store: stock.store(state).ok()?,
                rank: stock.rank,
            })
        };
        wanted.into_iter().map(far).collect()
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

    /// The same as the peer is asked for it.
    pub fn ask(&self, pages: &[Page]) -> cluster::Span {
        let pages = pages.iter().map(|page| page.0).collect();
        cluster::Span { pages, heads: Some(self.heads.clone().into()), state: self.state }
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
