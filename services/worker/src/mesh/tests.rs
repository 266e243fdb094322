//! Meshes on loopback, and callers that do not belong in them.

use std::io::{Read, Write};
use std::sync::mpsc;
use std::time::Duration;

use sha2::{Digest, Sha256};
use tokio::runtime::Runtime;

use super::*;

const SECRET: &str = "sesame";

/// The doors of a group. They are served by the runtime's own threads.
struct Ranks(Vec<Door>, Runtime);

impl Ranks {
    fn new(count: usize) -> Self {
        let runtime = Runtime::new().unwrap();
        let open = |_| runtime.block_on(Door::open("127.0.0.1", Some(SECRET), 7)).unwrap().0;
        Self((0..count).map(open).collect(), runtime)
    }

    fn begin(&self, epoch: u64, rank: usize) -> Arc<Mesh> {
        let addresses: Vec<_> = self.0.iter().map(|door| door.address.to_string()).collect();
        let _inside = self.1.enter();
        self.0[rank].begin(epoch, rank as u32, &addresses, Duration::from_hours(1));
        self.0[rank].current().borrow().clone().unwrap()
    }

    /// Calls rank 0, as the given rank would.
    fn call(&self, secret: &str, epoch: u64, rank: u32) -> TcpStream {
        let mut stream = TcpStream::connect(self.0[0].address).unwrap();
        let greeting = [&Sha256::digest(secret)[..], &epoch.to_be_bytes(), &rank.to_be_bytes()];
        stream.write_all(&greeting.concat()).unwrap();
        stream
    }
}

fn all_exchange(meshes: &[Arc<Mesh>], bytes: usize) {
    let part = |from: usize, to: usize| Bytes::from(vec![(from * 16 + to) as u8; bytes]);
    std::thread::scope(|scope| {
        for mesh in meshes {
            scope.spawn(move || {
                let got = mesh.exchange((0..meshes.len()).map(|to| part(mesh.rank, to)).collect());
                assert!(
                    got.unwrap()
                        .into_iter()
                        .eq((0..meshes.len()).map(|from| part(from, mesh.rank)))
                );
            });
        }
    });
}

#[test]
fn parts_of_any_size_cross_whichever_rank_hears_of_the_epoch_first() {
    let ranks = Ranks::new(3);
    let meshes = [2, 0, 1].map(|rank| ranks.begin(1, rank));
    [0, 1, 16 << 20].into_iter().for_each(|bytes| all_exchange(&meshes, bytes));
}

#[test]
fn an_abort_a_death_and_a_new_epoch_each_free_every_rank() {
    let ends: [fn(&mut Ranks, &Mesh); 3] = [
        |_, mesh| mesh.abort(),
        |ranks, _| drop(ranks.0.pop()),
        |ranks, _| drop(ranks.begin(2, 2)),
    ];
    for end in ends {
        let mut ranks = Ranks::new(3);
        let meshes = [0, 1, 2].map(|rank| ranks.begin(1, rank));
        all_exchange(&meshes, 1);
        let (early, released) = mpsc::channel();
        let late = early.clone();
        meshes[1].on_abort(Box::new(move || early.send(()).unwrap()));
        std::thread::scope(|scope| {
            let waiting = scope.spawn(|| meshes[0].exchange(vec![Bytes::new(); 3]));
            end(&mut ranks, &meshes[2]);
            assert!(matches!(waiting.join().unwrap(), Err(Error::Aborted)));
        });
        meshes[0].on_abort(Box::new(move || late.send(()).unwrap()));
        assert_eq!(released.iter().count(), 2);
    }
}

#[test]
fn a_caller_without_the_secret_the_epoch_or_a_seat_is_hung_up_on_and_harms_nothing() {
    let ranks = Ranks::new(2);
    let first = ranks.begin(5, 0);
    let hung_up = |mut stream: TcpStream| assert_eq!(stream.read(&mut [0]).unwrap_or(0), 0);
    for (secret, epoch, rank) in [("Sesame", 5, 1), (SECRET, 4, 1), (SECRET, 5, 0), (SECRET, 5, 2)]
    {
        hung_up(ranks.call(secret, epoch, rank));
    }
    let meshes = [first, ranks.begin(5, 1)];
    all_exchange(&meshes, 8);
    hung_up(ranks.call(SECRET, 5, 1));
    all_exchange(&meshes, 8);
}

#[test]
fn a_peer_that_sends_too_much_ends_the_epoch_and_the_next_one_works() {
    let ranks = Ranks::new(2);
    for (epoch, bytes, cause) in
        [(1, &[255; 4][..], "over the limit"), (2, &[0; 12], "out of step")]
    {
        let (mesh, mut peer) = (ranks.begin(epoch, 0), ranks.call(SECRET, epoch, 1));
        peer.write_all(bytes).unwrap();
        assert_eq!(peer.read(&mut [0]).unwrap_or(0), 0);
        assert!(mesh.end("").contains(cause));
    }
    all_exchange(&[0, 1].map(|rank| ranks.begin(3, rank)), 8);
}

#[tokio::test]
async fn only_a_caller_with_the_secret_and_the_incarnation_may_ask_for_pages() {
    let (door, mut callers) = Door::open("127.0.0.1", Some(SECRET), 7).await.unwrap();
    let address = door.address.to_string();
    for (key, incarnation) in [(door.key, 6), (Key::default(), 7)] {
        let mut refused = call_for_pages(&address, key, incarnation).await.unwrap();
        assert!(tokio::io::AsyncReadExt::read_u8(&mut refused).await.is_err());
    }
    let admitted = call_for_pages(&address, door.key, 7).await.unwrap();
    assert_eq!(callers.recv().await.unwrap().peer_addr().unwrap(), admitted.local_addr().unwrap());
}
