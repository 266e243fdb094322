//! A frame between two ranks: its length in four bytes, then that many.

use std::io::{self, ErrorKind, IoSlice, Read, Write};

use baton_proto::MAX_CLUSTER_MESSAGE;
use bytes::Bytes;

fn check(length: usize) -> io::Result<()> {
    let refusal =
        || format!("a frame of {length} bytes is over the limit of {MAX_CLUSTER_MESSAGE}");
    if length > MAX_CLUSTER_MESSAGE { Err(io::Error::other(refusal())) } else { Ok(()) }
}

pub fn write(mut stream: impl Write, frame: &[u8]) -> io::Result<()> {
    check(frame.len())?;
    let length = (frame.len() as u32).to_le_bytes();
    let mut rest = &mut [IoSlice::new(&length), IoSlice::new(frame)][..];
    while !rest.is_empty() {
        match stream.write_vectored(rest) {
            Ok(written) => IoSlice::advance_slices(&mut rest, written),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

pub fn read(stream: &mut impl Read) -> io::Result<Bytes> {
    let mut fill = |buffer: &mut [u8]| {
        stream.read_exact(buffer).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => io::Error::other("it closed the connection"),
            _ => error,
        })
    };
    let mut length = [0; 4];
    fill(&mut length)?;
    let length = u32::from_le_bytes(length) as usize;
    check(length)?;
    let mut frame = vec![0; length];
    fill(&mut frame)?;
    Ok(frame.into())
}
