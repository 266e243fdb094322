//! Downloads from the Hugging Face hub. A file appears in the cache only when it is whole.
//!
//! The requests are made here because the hf-hub crate cannot be told to trust the system's
//! certificate roots, which mirrors and company proxies need.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::cache::{home, variable};
use crate::terminal::{Bar, Unit};

const CONNECT_PATIENCE: Duration = Duration::from_secs(10);
/// A connection that is silent for so long counts as broken.
const READ_PATIENCE: Duration = Duration::from_mins(1);
const TOKEN_ADVICE: &str = "a private or gated model needs an HF_TOKEN that has access to it";

/// One commit of one model.
pub struct Commit {
    pub id: String,
    name: String,
    client: Client,
    files: Vec<String>,
}

#[derive(Deserialize)]
struct Listing {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

impl Commit {
    /// Asks the hub what a revision stands for now.
    pub fn find(name: &str, revision: &str) -> Result<Self> {
        let (client, escaped) = (Client::new(), revision.replace('/', "%2F"));
        let (reply, hub) =
            (client.get(&format!("api/models/{name}/revision/{escaped}"), 0), &client.endpoint);
        let Listing { sha, siblings } = match reply.and_then(|it| it.into_body().read_json()) {
            Ok(listing) => listing,
            // The hub answers for a model that does not exist as it does for a private one.
            Err(ureq::Error::StatusCode(code @ (401 | 403 | 404))) => bail!(
                "`{name}` is not a folder, and {hub} has no such model with a revision \
                 `{revision}` that you may read (HTTP {code}); {TOKEN_ADVICE}"
            ),
            Err(error) => bail!(
                "`{name}` is not a folder or wholly in the cache, and {hub} cannot be asked: {error}"
            ),
        };
        ensure!(is_file_name(&sha), "the hub gave `{sha}` as a commit");
        let files = siblings.into_iter().map(|sibling| sibling.rfilename).collect();
        Ok(Self { id: sha, name: name.into(), client, files })
    }

    pub fn has(&self, file: &str) -> bool {
        self.files.iter().any(|listed| listed == file)
    }

    /// Fetches `file` unless it is in `folder`.
    pub fn download(&self, file: &str, folder: &Path) -> Result<()> {
        ensure!(is_file_name(file) && self.has(file), "{} has no {file} on the hub", self.name);
        let target = folder.join(file);
        if target.exists() {
            return Ok(());
        }
        let failed = || format!("cannot download {file} of {} to {}", self.name, target.display());
        fs::create_dir_all(folder).with_context(failed)?;
        self.transfer(file, &target).with_context(failed)
    }

    /// Tries for as long as each attempt gets further. Processes that want one file take turns.
    fn transfer(&self, file: &str, target: &Path) -> Result<()> {
        let bar = Bar::start(format!("Download {file}"), Unit::Bytes);
        let path = target.with_added_extension("incomplete");
        let mut partial = File::options().create(true).append(true).open(&path)?;
        partial.lock()?;
        if target.exists() {
            return Ok(());
        }
        let mut held = partial.metadata()?.len();
        while let Err(error) = self.attempt(file, &mut partial, held, &bar) {
            let before = std::mem::replace(&mut held, partial.metadata()?.len());
            ensure!(held > before, error);
        }
        fs::rename(&path, target)?;
        bar.finish();
        Ok(())
    }

    /// Adds the rest of a file to the bytes that are `held`.
    fn attempt(&self, file: &str, partial: &mut File, held: u64, bar: &Bar) -> Result<()> {
        // The last byte is asked for again, as an empty range would be refused.
        let from = held.saturating_sub(1);
        let reply = self.client.get(&format!("{}/resolve/{}/{file}", self.name, self.id), from);
        let reply = reply.map_err(|error| match error {
            ureq::Error::StatusCode(code @ (401 | 403)) => anyhow!("HTTP {code}; {TOKEN_ADVICE}"),
            error => error.into(),
        })?;
        let mut done = if reply.status() == StatusCode::PARTIAL_CONTENT { from } else { 0 };
        partial.set_len(done)?;

        let total = reply.body().content_length().map_or(0, |rest| done + rest);
        let (mut body, mut buffer) = (reply.into_body().into_reader(), vec![0; 1 << 20]);
        while let count @ 1.. = body.read(&mut buffer)? {
            partial.write_all(&buffer[..count])?;
            done += count as u64;
            bar.set(done, total);
        }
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
    fn new() -> Self {
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .accept_encoding("identity")
            .user_agent(concat!("baton/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(Some(CONNECT_PATIENCE))
            .timeout_per_read(Some(READ_PATIENCE));
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(home().join("token")).ok());
        Self {
            agent: config.build().into(),
            endpoint: endpoint.trim_end_matches('/').into(),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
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
