//! Prints the rate of a plain copy from memory to memory over one loopback TCP connection, beside
//! which the gRPC transport's rate can be judged.

use std::io::{Read, Result, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Instant;

/// About the KV of 8,192 tokens of Qwen3-30B-A3B.
const BYTES: usize = 800 << 20;

fn main() -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let (mut sender, mut receiver) =
        (TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0);
    let (from, mut to) = (vec![1; BYTES], vec![2; BYTES]);
    for _ in 0..5 {
        let began = Instant::now();
        std::thread::scope(|scope| {
            let sending = scope.spawn(|| sender.write_all(&from));
            receiver.read_exact(&mut to).and(sending.join().expect("a write does not panic"))
        })?;
        println!("{:.2} GB/s", BYTES as f64 / began.elapsed().as_secs_f64() / 1e9);
    }
    Ok(())
}
