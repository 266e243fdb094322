//! Downloads from the Hugging Face hub into the cache that its other clients use. A file appears
//! there only when it is whole.
//!
//! The requests are made here because hf-hub's blocking client cannot be told to trust the system's
//! certificate roots, which mirrors and company proxies need.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use hf_hub::api::RepoInfo;
use hf_hub::{Cache, CacheRepo};
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::terminal::{Bar, Unit};

/// One commit of one model.
pub struct Revision {
    name: String,
    client: Client,
    cache: CacheRepo,
    info: RepoInfo,
}

impl Revision {
    /// Asks the hub for the head of the model's main branch.
    pub fn latest(name: &str) -> Result<Self> {
        let cache = Cache::from_env();
        let client = Client::new(cache.token());
        let listing = client.get(&format!("api/models/{name}/revision/main"), 0);
        let info: RepoInfo = match listing.and_then(|reply| reply.into_body().read_json()) {
            Ok(info) => info,
            // The hub answers for a model that does not exist as it does for a private one.
            Err(ureq::Error::StatusCode(code @ (401 | 403 | 404))) => bail!(
                "`{name}` is not a folder, and {} has no such model that you may read (HTTP {code})",
                client.endpoint
            ),
            Err(error) => bail!(
                "`{name}` is not a folder or a cached model, and {} cannot be asked: {error}",
                client.endpoint
            ),
        };
        ensure!(is_file_name(&info.sha), "the hub gave `{}` as a commit", info.sha);
        Ok(Self { name: name.into(), client, cache: cache.model(name.into()), info })
    }

    /// Where the commit's files are kept.
    pub fn folder(&self) -> PathBuf {
        self.cache.pointer_path(&self.info.sha)
    }

    pub fn has(&self, file: &str) -> bool {
        self.info.siblings.iter().any(|sibling| sibling.rfilename == file)
    }

    /// Fetches `file` unless it is in the folder.
    pub fn download(&self, file: &str) -> Result<()> {
        ensure!(is_file_name(file) && self.has(file), "{} has no {file} on the hub", self.name);
        let target = self.folder().join(file);
        if target.exists() {
            return Ok(());
        }
        let failed = || format!("cannot download {file} of {} to {}", self.name, target.display());
        self.transfer(file, &target).with_context(failed)
    }

    /// Makes this the commit that the model's name means from now on.
    pub fn remember(&self) -> Result<()> {
        self.cache.create_ref(&self.info.sha).context("cannot write to the hub cache")
    }

    /// Goes on from where an earlier attempt stopped. Processes that want one file take turns.
    fn transfer(&self, file: &str, target: &Path) -> Result<()> {
        let bar = Bar::start(format!("Download {file}"), Unit::Bytes);
        fs::create_dir_all(self.folder())?;
        let path = target.with_added_extension("incomplete");
        let mut partial = File::options().create(true).append(true).open(&path)?;
        partial.lock()?;
        if target.exists() {
            return Ok(());
        }
        // The last byte is asked for again, as an empty range would be refused.
        let from = partial.metadata()?.len().saturating_sub(1);
        let reply =
            self.client.get(&format!("{}/resolve/{}/{file}", self.name, self.info.sha), from)?;
        let mut done = if reply.status() == StatusCode::PARTIAL_CONTENT { from } else { 0 };
        partial.set_len(done)?;

        let total = reply.body().content_length().map_or(0, |rest| done + rest);
        let (mut body, mut buffer) = (reply.into_body().into_reader(), vec![0; 1 << 20]);
        while let count @ 1.. = body.read(&mut buffer)? {
            partial.write_all(&buffer[..count])?;
            done += count as u64;
            bar.set(done, total);
        }
        fs::rename(&path, target)?;
        bar.finish();
        Ok(())
    }
}

/// Names from the hub become paths, and must stay inside the cache.
fn is_file_name(name: &str) -> bool {
    Path::new(name).file_name().is_some_and(|last| last == name)
}

struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
}

impl Client {
    fn new(token: Option<String>) -> Self {
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .accept_encoding("identity")
            .user_agent(concat!("baton/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(Some(Duration::from_secs(30)));
        let endpoint = std::env::var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        Self {
            agent: config.build().into(),
            endpoint: endpoint.trim_end_matches('/').into(),
            token,
        }
    }

    fn get(&self, path: &str, from: u64) -> Result<Response<Body>, ureq::Error> {
        let mut request = self.agent.get(format!("{}/{path}", self.endpoint));
        if from > 0 {
            request = request.header("Range", format!("bytes={from}-"));
        }
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        request.call()
    }
}
