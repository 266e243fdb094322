//! What a prefill worker does for those that pull from it. It hands out pages without asking whose
//! they are: the caller knows the secret, and trusts them only once it has checked the lease.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use baton_model::faults::{self, Point};
use baton_model::{Page, PageStore, Role};
use baton_proto::v1::cluster::lender_server::{Lender, LenderServer};
use baton_proto::v1::cluster::{Ask, Exported, Exporting, Lease, Piece, Span, Standing, ask};
use bytes::{Bytes, BytesMut};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::task::{JoinSet, spawn_blocking};
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
use tonic::transport::Server;
use tonic::{Request, Response, Status, Streaming};

use super::direct::{Breaker, direct};
use super::stream::PIECE_BYTES;
use super::{Stock, page_bytes, to_pages};

type Answer<T> = Result<Response<T>, Status>;
type Answers<T> = ReceiverStream<Result<T, Status>>;

/// Serves `callers` for as long as the result lives, if this is a prefill worker.
pub fn lend(stock: Arc<Stock>, callers: mpsc::Receiver<TcpStream>) -> JoinSet<()> {
    let mut task = JoinSet::new();
    if stock.role == Role::Prefill {
        let callers = ReceiverStream::new(callers).map(Ok::<_, std::io::Error>);
        task.spawn(async move {
            let served =
                Server::builder().serve_with_incoming(LenderServer::from_arc(stock), callers);
            if let Err(error) = served.await {
                tracing::error!("pages are no longer lent: {error}");
            }
        });
    }
    task
}

fn failure(error: impl ToString) -> Status {
    Status::internal(error.to_string())
}

#[tonic::async_trait]
impl Lender for Stock {
    type ReadStream = Answers<Piece>;
    type CoupleStream = Answers<Standing>;

    async fn check(&self, lease: Request<Lease>) -> Answer<Standing> {
        Ok(Response::new(Standing { stands: self.loans.stands(lease.get_ref().number) }))
    }

    async fn read(&self, span: Request<Span>) -> Answer<Self::ReadStream> {
        let (store, span) = (self.store(span.get_ref().state)?, span.into_inner());
        let (mut pages, heads): (_, Range<_>) =
            (to_pages(&span.pages), span.heads.unwrap_or_default().into());
        if heads.len() > store.layout().heads.len() {
            return Err(Status::invalid_argument("it has fewer heads"));
        }
        if faults::strikes(Point::StreamCut, self.rank, pages.len()) {
            pages.truncate(1);
        }
        let (pieces, stream) = mpsc::channel(1);
        spawn_blocking(move || send_pieces(store.as_ref(), &pages, heads, &pieces));
        Ok(Response::new(ReceiverStream::new(stream)))
    }

    async fn export(&self, which: Request<Exporting>) -> Answer<Exported> {
        let store = self.store(which.get_ref().state)?;
        let exported = spawn_blocking(move || direct(store.as_ref())?.export()).await;
        Ok(Response::new(Exported { handle: exported.map_err(failure)?.map_err(failure)? }))
    }

    async fn couple(&self, asks: Request<Streaming<Ask>>) -> Answer<Self::CoupleStream> {
        let (stores, (failures, stream)) =
            ([false, true].map(|state| self.store(state)), mpsc::channel(1));
        tokio::spawn(async move {
            if let Err(status) = couple(stores, asks.into_inner()).await {
                drop(failures.send(Err(status)).await);
            }
        });
        Ok(Response::new(ReceiverStream::new(stream)))
    }
}

/// Reads one piece while those before it are on their way, into a buffer that one of them has left.
fn send_pieces(
    store: &dyn PageStore,
    pages: &[Page],
    heads: Range<usize>,
    pieces: &mpsc::Sender<Result<Piece, Status>>,
) -> Option<()> {
    let (size, mut used) = (page_bytes(store, &heads), VecDeque::<Bytes>::new());
    pages.chunks(PIECE_BYTES.div_ceil(size)).try_for_each(|pages| {
        let spare = used.pop_front_if(|oldest| oldest.is_unique());
        let mut buffer = spare.map(BytesMut::from).unwrap_or_default();
        buffer.resize(pages.len() * size, 0);
        let read = store.read(baton_model::Span { pages, heads: heads.clone() }, &mut buffer);
        let data = buffer.freeze();
        used.push_back(data.clone());
        pieces.blocking_send(read.map(|()| Piece { data }).map_err(failure)).ok()
    })
}

/// Sends what is asked for, on a thread that is freed when the caller goes.
async fn couple(
    [pages, states]: [Result<Arc<dyn PageStore>, Status>; 2],
    mut asks: Streaming<Ask>,
) -> Result<(), Status> {
    let Some(Ask { kind: Some(ask::Kind::Invitation(invitation)), state }) = asks.message().await?
    else {
        return Err(Status::invalid_argument("an invitation must come first"));
    };
    let store = if state { states } else { pages }?;
    let (breaker, (spans, mut wanted)) = (Breaker::default(), mpsc::channel::<Span>(1));
    let broken = breaker.flag();
    let sending = spawn_blocking(move || {
        let mut pair = direct(store.as_ref())?.join(&invitation, true, broken)?;
        while let Some(Span { pages, heads, .. }) = wanted.blocking_recv() {
            let (pages, heads) = (&to_pages(&pages), heads.unwrap_or_default().into());
            pair.send(baton_model::Span { pages, heads })?;
        }
        baton_model::Result::Ok(())
    });
    let listening = async {
        while let Some(Ask { kind: Some(ask::Kind::Send(span)), .. }) = asks.message().await? {
            // If the thread has failed, it says why.
            drop(spans.send(span).await);
        }
        Ok(())
    };
    tokio::select! {
        sent = sending => sent.map_err(failure)?.map_err(failure),
        heard = listening => heard,
    }
}
