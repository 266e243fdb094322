//! A stand-in for the Hugging Face hub that has one model, and an empty cache to download it to.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};

use serde_json::json;
use tempfile::TempDir;

use crate::{Folder, baton};

const COMMIT: &str = "0123abcd";

/// Serves until the test executable ends.
pub struct Hub {
    address: SocketAddr,
    home: TempDir,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    asked: Vec<String>,
    cut: Option<&'static str>,
}

impl Hub {
    /// The name of its model.
    pub const MODEL: &str = "tests/seeded";

    /// Publishes every file of `folder`.
    pub fn serve(folder: Folder) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, state) = (listener.local_addr().unwrap(), Arc::<Mutex<State>>::default());
        let shared = state.clone();
        let files = read_all(Path::new(folder.path()));
        std::thread::spawn(move || {
            for connection in listener.incoming() {
                answer(connection.unwrap(), &files, &shared);
            }
        });
        Self { address, home: TempDir::new().unwrap(), state }
    }

    /// The command `baton ARGUMENTS`, pointed at this hub and its cache.
    pub fn baton(&self, arguments: &[&str]) -> Command {
        let mut command = baton(arguments);
        command.env("HF_ENDPOINT", format!("http://{}", self.address));
        command.env("HF_HOME", self.home.path()).env("NO_PROXY", "127.0.0.1");
        command
    }

    /// Makes the next download of `file` break off half way.
    pub fn cut_once(&self, file: &'static str) {
        self.state.lock().unwrap().cut = Some(file);
    }

    /// What has been asked for since the last call: `listing`, `FILE` or `FILE from BYTE`.
    pub fn take_asked(&self) -> Vec<String> {
        std::mem::take(&mut self.state.lock().unwrap().asked)
    }
}

fn read_all(folder: &Path) -> Vec<(String, Vec<u8>)> {
    let entries = folder.read_dir().unwrap().map(Result::unwrap);
    let name = |entry: &std::fs::DirEntry| entry.file_name().into_string().unwrap();
    entries.map(|entry| (name(&entry), std::fs::read(entry.path()).unwrap())).collect()
}

fn answer(mut connection: TcpStream, files: &[(String, Vec<u8>)], state: &Mutex<State>) {
    let lines = BufReader::new(&connection).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let Some(path) = head.first().and_then(|line| line.split(' ').nth(1)) else { return };
    let range = head.iter().find_map(|line| line.strip_prefix("range: bytes="));
    let from: Option<usize> = range.map(|range| range.trim_end_matches('-').parse().unwrap());

    let names: Vec<_> = files.iter().map(|(name, _)| json!({ "rfilename": name })).collect();
    let listing = json!({ "sha": COMMIT, "siblings": names }).to_string();
    let wanted = path.strip_prefix(&format!("/{}/resolve/{COMMIT}/", Hub::MODEL));
    let (status, body, asked) = match (files.iter().find(|(name, _)| wanted == Some(name)), from) {
        (Some((name, bytes)), None) => (200, &bytes[..], name.clone()),
        (Some((name, bytes)), Some(from)) => (206, &bytes[from..], format!("{name} from {from}")),
        _ if path == format!("/api/models/{}/revision/main", Hub::MODEL) => {
            (200, listing.as_bytes(), "listing".into())
        }
        _ => (404, &[][..], path.into()),
    };
    let mut state = state.lock().unwrap();
    let cut = state.cut.take_if(|file| *file == asked).is_some();
    state.asked.push(asked);
    let length = body.len();
    let head =
        format!("HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n");
    // The client may have been killed.
    let _ = connection.write_all(&[head.as_bytes(), &body[..length >> u8::from(cut)]].concat());
}
