//! The direct transports, for fake devices in one process.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, RwLock};
use std::time::Duration;

use baton_model::{
    CacheLayout, DirectStore, Error, Page, PageStore, Pair, RemoteCache, Result, Span, Transport,
};

type Wire = (Option<mpsc::SyncSender<Vec<u8>>>, Option<mpsc::Receiver<Vec<u8>>>);

/// What joins the devices.
#[derive(Default)]
pub struct Fabric {
    /// Transports whose set-up fails.
    pub absent: Vec<Transport>,
    pub attempts: AtomicU32,
    /// Mappings and ends of pairs that have not been dropped.
    pub open: AtomicU32,
    /// While it is locked, pulls from a mapping wait before they read.
    pub gate: RwLock<()>,
    /// Pulls that have come to the gate.
    pub pulls: AtomicU32,
    /// The next send is lost.
    pub loses_a_send: AtomicBool,
    pub exported: Mutex<Vec<Arc<dyn PageStore>>>,
    pub wires: Mutex<Vec<Wire>>,
}

#[derive(Clone)]
pub struct Device {
    pub cache: Arc<dyn PageStore>,
    pub fabric: Arc<Fabric>,
}

/// A device's share in a mapping or a pair.
struct Open(Device);

impl Drop for Open {
    fn drop(&mut self) {
        self.0.fabric.open.fetch_sub(1, SeqCst);
    }
}

impl Device {
    fn open(&self, transport: Transport) -> Result<Open> {
        self.fabric.attempts.fetch_add(1, SeqCst);
        if self.fabric.absent.contains(&transport) {
            return Err(Error::Device(format!("no {transport} here")));
        }
        self.fabric.open.fetch_add(1, SeqCst);
        Ok(Open(self.clone()))
    }
}

fn bytes(cache: &dyn PageStore, span: Span) -> Result<Vec<u8>> {
    let mut bytes = vec![0; span.pages.len() * cache.layout().head_bytes];
    cache.read(span, &mut bytes).map(|()| bytes)
}

fn list<T>(list: &Mutex<Vec<T>>, item: T) -> Result<Vec<u8>> {
    let mut list = list.lock().unwrap();
    list.push(item);
    Ok(vec![list.len() as u8 - 1])
}

impl PageStore for Device {
    fn layout(&self) -> &CacheLayout {
        self.cache.layout()
    }

    fn read(&self, span: Span, bytes: &mut [u8]) -> Result<()> {
        self.cache.read(span, bytes)
    }

    fn write(&self, span: Span, bytes: &[u8]) -> Result<()> {
        self.cache.write(span, bytes)
    }

    fn direct(&self) -> Option<&dyn DirectStore> {
        Some(self)
    }
}

impl DirectStore for Device {
    fn export(&self) -> Result<Vec<u8>> {
        list(&self.fabric.exported, self.cache.clone())
    }

    fn attach(&self, exported: &[u8]) -> Result<Box<dyn RemoteCache>> {
        let remote = self.fabric.exported.lock().unwrap()[exported[0] as usize].clone();
        Ok(Box::new(Mapping(self.open(Transport::Ipc)?, remote)))
    }

    fn invite(&self) -> Result<Vec<u8>> {
        let (sender, receiver) = mpsc::sync_channel(0);
        list(&self.fabric.wires, (Some(sender), Some(receiver)))
    }

    fn join(
        &self,
        invitation: &[u8],
        sends: bool,
        broken: Arc<AtomicBool>,
    ) -> Result<Box<dyn Pair>> {
        let (sender, receiver) = &mut self.fabric.wires.lock().unwrap()[invitation[0] as usize];
        let wire = (sender.take_if(|_| sends), receiver.take_if(|_| !sends));
        Ok(Box::new(End { own: self.open(Transport::Nccl)?, wire, broken }))
    }
}

struct Mapping(Open, Arc<dyn PageStore>);

impl RemoteCache for Mapping {
    fn pull(&self, from: Span, to: &[Page]) -> Result<()> {
        let Self(Open(own), remote) = self;
        own.fabric.pulls.fetch_add(1, SeqCst);
        drop(own.fabric.gate.read());
        own.write(Span { pages: to, heads: from.heads.clone() }, &bytes(remote.as_ref(), from)?)
    }
}

struct End {
    own: Open,
    wire: Wire,
    broken: Arc<AtomicBool>,
}

impl Pair for End {
    fn send(&mut self, span: Span) -> Result<()> {
        if self.own.0.fabric.loses_a_send.swap(false, SeqCst) {
            return Ok(());
        }
        self.wire.0.as_ref().unwrap().send(bytes(&self.own.0, span)?).or(Err(Error::Aborted))
    }

    fn receive(&mut self, span: Span, keep: bool) -> Result<()> {
        loop {
            match self.wire.1.as_ref().unwrap().recv_timeout(Duration::from_millis(5)) {
                Ok(bytes) if keep => return self.own.0.write(span, &bytes),
                Ok(_) => return Ok(()),
                Err(RecvTimeoutError::Timeout) if !self.broken.load(SeqCst) => {}
                Err(_) => return Err(Error::Aborted),
            }
        }
    }
}
