//! A stand-in for the Hugging Face hub that has one model, and an empty cache to download it to.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};

use serde_json::json;
use tempfile::TempDir;

use crate::{Folder, baton};

/// Serves until the test executable ends.
pub struct Hub {
    address: SocketAddr,
    home: TempDir,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// For each revision as a URL spells it, commits included, its commit.
    revisions: BTreeMap<String, String>,
    /// By commit and name.
    files: BTreeMap<String, BTreeMap<String, Vec<u8>>>,
    token: Option<&'static str>,
    asked: Vec<String>,
    cuts: VecDeque<(&'static str, usize)>,
}

impl Hub {
    /// The name of its model.
    pub const MODEL: &str = "tests/seeded";

    /// Publishes every file of `folder` as `main`.
    pub fn serve(folder: Folder) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, state) = (listener.local_addr().unwrap(), Arc::<Mutex<State>>::default());
        let shared = state.clone();
        std::thread::spawn(move || {
            for connection in listener.incoming() {
                answer(connection.unwrap(), &shared);
            }
        });
        let hub = Self { address, home: TempDir::new().unwrap(), state };
        hub.publish("main", &folder);
        hub
    }

    /// Points a revision at a new commit of `folder`, and gives that.
    pub fn publish(&self, revision: &str, folder: &Folder) -> String {
        let mut state = self.state.lock().unwrap();
        let commit = format!("{:040x}", state.files.len());
        let entries = std::fs::read_dir(folder.path()).unwrap().map(Result::unwrap);
        let name = |entry: &std::fs::DirEntry| entry.file_name().into_string().unwrap();
        let files = entries.map(|entry| (name(&entry), std::fs::read(entry.path()).unwrap()));
        state.files.insert(commit.clone(), files.collect());
        let names = [revision.replace('/', "%2F"), commit.clone()];
        state.revisions.extend(names.map(|name| (name, commit.clone())));
        commit
    }

    /// From now on the model is listed for all, but its files need this token.
    pub fn gate(&self, token: &'static str) {
        self.state.lock().unwrap().token = Some(token);
    }

    /// The `HF_HOME` of its commands.
    pub fn home(&self) -> &Path {
        self.home.path()
    }

    /// The command `baton ARGUMENTS`, pointed at this hub and its cache, with no token.
    pub fn baton(&self, arguments: &[&str]) -> Command {
        let mut command = baton(arguments);
        command.env("HF_ENDPOINT", format!("http://{}", self.address));
        command.env("HF_HOME", self.home()).env("NO_PROXY", "127.0.0.1");
        command.env_remove("HF_TOKEN").env_remove("HF_HUB_CACHE").env_remove("HF_HUB_OFFLINE");
        command
    }

    /// Makes one more download of `file` break off after so many bytes.
    pub fn cut(&self, file: &'static str, bytes: usize) {
        self.state.lock().unwrap().cuts.push_back((file, bytes));
    }

    /// What has been asked for since the last call: `listing`, `FILE` or `FILE from BYTE`.
    pub fn take_asked(&self) -> Vec<String> {
        std::mem::take(&mut self.state.lock().unwrap().asked)
    }
}

impl State {
    fn listing(&self, path: &str) -> Option<String> {
        let revision = path.strip_prefix(&format!("/api/models/{}/revision/", Hub::MODEL))?;
        let commit = self.revisions.get(revision)?;
        let names = self.files[commit].keys().map(|name| json!({ "rfilename": name }));
        Some(json!({ "sha": commit, "siblings": Vec::from_iter(names) }).to_string())
    }

    fn file<'a>(&self, path: &'a str) -> Option<(&'a str, &[u8])> {
        let (commit, name) =
            path.strip_prefix(&format!("/{}/resolve/", Hub::MODEL))?.split_once('/')?;
        Some((name, self.files.get(commit)?.get(name)?))
    }
}

fn answer(mut connection: TcpStream, state: &Mutex<State>) {
    let lines = BufReader::new(&connection).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let Some(path) = head.first().and_then(|line| line.split(' ').nth(1)) else { return };
    let header = |start| head.iter().find_map(|line| line.strip_prefix(start));
    let from: Option<usize> =
        header("range: bytes=").map(|range| range.trim_end_matches('-').parse().unwrap());

    let mut state = state.lock().unwrap();
    let barred = state.token.is_some_and(|token| header("authorization: Bearer ") != Some(token));
    let (status, mut body, asked) = match (state.file(path), from, state.listing(path)) {
        (Some((name, _)), ..) if barred => (401, Vec::new(), name.into()),
        (Some((name, bytes)), None, _) => (200, bytes.into(), name.into()),
        (Some((name, bytes)), Some(from), _) => {
            (206, bytes[from..].into(), format!("{name} from {from}"))
        }
        (.., Some(listing)) => (200, listing.into(), "listing".into()),
        _ => (404, Vec::new(), path.to_owned()),
    };
    let length = body.len();
    if let Some((_, bytes)) = state.cuts.pop_front_if(|(file, _)| path.ends_with(*file)) {
        body.truncate(bytes);
    }
    state.asked.push(asked);
    let head =
        format!("HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n");
    // The client may have been killed.
    let _ = connection.write_all(&[head.as_bytes(), &body].concat());
}
