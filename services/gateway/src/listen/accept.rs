//! The connections of a public port, with TLS if that is set.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::serve::Listener;
use futures::stream::{self, BoxStream, StreamExt};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tokio_util::sync::CancellationToken;

use crate::StartError;

/// How long a caller has for its handshake.
const HANDSHAKE: Duration = Duration::from_secs(10);
/// How long a connection is quiet before TCP asks whether the caller's host is still there.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_mins(1));

/// They end when the port has closed.
pub type Connections<T> = BoxStream<'static, T>;

/// Accepts until `drain`, and then closes the port.
pub fn plain(listener: TcpListener, drain: &CancellationToken) -> Connections<TcpStream> {
    let next = async |(mut listener, drain): (TcpListener, CancellationToken)| {
        let (connection, _) = drain.run_until_cancelled(Listener::accept(&mut listener)).await?;
        // These fail only on a connection that has already closed.
        drop(connection.set_nodelay(true));
        drop(SockRef::from(&connection).set_tcp_keepalive(&KEEPALIVE));
        Some((connection, (listener, drain)))
    };
    stream::unfold((listener, drain.clone()), next).boxed()
}

/// Those of `plain` that begin a handshake in time, and before `drain`. An HTTP/2 server waits for ever
/// for one, even to shut down.
pub fn heard(plain: Connections<TcpStream>, drain: CancellationToken) -> Connections<TcpStream> {
    let hear = move |connection: TcpStream| {
        drain.clone().run_until_cancelled_owned(async {
            timeout(HANDSHAKE, connection.peek(&mut [0])).await.ok()?.ok()?;
            Some(connection)
        })
    };
    plain.map(hear).buffer_unordered(usize::MAX).filter_map(async |heard| heard?).boxed()
}

/// A certificate and its key.
pub struct Tls(ServerConfig);

impl Tls {
    /// Reads two PEM files: the chain, with the server's own certificate first, and its key.
    pub fn load(chain: &Path, key: &Path) -> Result<Self, StartError> {
        let certificates = CertificateDer::pem_file_iter(chain).and_then(Iterator::collect);
        let certificates: Vec<_> = certificates.map_err(|cause| StartError::file(chain, cause))?;
        if certificates.is_empty() {
            return Err(StartError::file(chain, "it holds no certificate in PEM"));
        }
        let private = PrivateKeyDer::from_pem_file(key).map_err(|cause| {
            StartError::file(key, format!("cannot read a private key: {cause}"))
        })?;
        let config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .and_then(|it| it.with_no_client_auth().with_single_cert(certificates, private));
        let unfit = |cause| format!("it does not go with {}: {cause}", chain.display());
        config.map(Self).map_err(|cause| StartError::file(key, unfit(cause)))
    }

    /// Those of `plain` that finish a handshake, for the application protocol `alpn`.
    pub(super) fn secure(
        &self,
        plain: Connections<TcpStream>,
        alpn: &str,
    ) -> Connections<TlsStream<TcpStream>> {
        let mut config = self.0.clone();
        config.alpn_protocols = vec![alpn.into()];
        let acceptor = TlsAcceptor::from(Arc::new(config));
        let shake = move |connection| timeout(HANDSHAKE, acceptor.accept(connection));
        let shaken = plain.map(shake).buffer_unordered(usize::MAX);
        shaken.filter_map(async |outcome| outcome.ok()?.ok()).boxed()
    }
}
