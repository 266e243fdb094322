//! A gRPC method whose handler gets its message undecoded. A message can take sixty times its size
//! once decoded, so that must wait its turn in [`Gateway::compute`].

use std::marker::PhantomData;
use std::sync::Arc;

use axum::extract::State;
use axum::routing::{MethodRouter, post};
use futures::{Stream, TryFutureExt};
use prost::Message;
use prost::bytes::{Buf, Bytes};
use tonic::codec::{BufferSettings, Codec, DecodeBuf, Decoder};
use tonic::server::Grpc;
use tonic::{Request, Response, Status};
use tonic_prost::ProstEncoder;

use crate::error::{Error, Result};
use crate::gateway::Gateway;

pub type Call = Request<Bytes>;

/// On the wire, one reply is a stream of one.
pub fn method<Reply, Replies, Answer>(
    handler: fn(Arc<Gateway>, Call) -> Answer,
) -> MethodRouter<Arc<Gateway>>
where
    Reply: Message + 'static,
    Replies: Stream<Item = Result<Reply, Status>> + Send + 'static,
    Answer: Future<Output = Result<Replies>> + Send + 'static,
{
    post(move |State(gateway): State<Arc<Gateway>>, call: axum::extract::Request| async move {
        let grpc = Grpc::new(Undecoded::<Reply>(PhantomData));
        let mut grpc = grpc.max_decoding_message_size(gateway.max_request_bytes);
        let answer =
            |call| handler(gateway.clone(), call).map_ok(Response::new).err_into::<Status>();
        grpc.server_streaming(tower::service_fn(answer), call).await
    })
}

pub fn decode<T: Message + Default>(message: Bytes) -> Result<T> {
    T::decode(message).map_err(|cause| Error::Malformed(cause.to_string()))
}

struct Undecoded<Reply>(PhantomData<Reply>);

impl<Reply: Message + 'static> Codec for Undecoded<Reply> {
    type Encode = Reply;
    type Decode = Bytes;
    type Encoder = ProstEncoder<Reply>;
    type Decoder = Self;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::new(BufferSettings::default())
    }

    fn decoder(&mut self) -> Self {
        Self(PhantomData)
    }
}

impl<Reply> Decoder for Undecoded<Reply> {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, message: &mut DecodeBuf) -> Result<Option<Bytes>, Status> {
        Ok(Some(message.copy_to_bytes(message.remaining())))
    }
}
