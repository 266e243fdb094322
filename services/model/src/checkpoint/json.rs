//! The one reader of a checkpoint's JSON files, which Python wrote and editors have touched.

use std::path::Path;

use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// Reads a JSON file. A byte order mark is skipped, Python's bare `Infinity` is taken as a number
/// beyond any `f32`, and its `NaN` as a string, which no reader of a number accepts.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = std::fs::read_to_string(path).map_err(|cause| Error::unreadable(path, cause))?;
    let text = text.strip_prefix('\u{feff}').unwrap_or(&text);
    serde_json::from_str(text)
        .or_else(|_| serde_json::from_slice(&standardize(text.as_bytes())))
        .map_err(|cause| Error::unreadable(path, cause))
}

/// Rewrites the two bare words, outside strings.
fn standardize(mut rest: &[u8]) -> Vec<u8> {
    let mut standard = Vec::with_capacity(rest.len());
    let mut in_string = false;
    while let [first, ..] = rest {
        let (taken, written): (usize, &[u8]) = match rest {
            [b'\\', _, ..] if in_string => (2, &rest[..2]),
            _ if !in_string && rest.starts_with(b"Infinity") => (8, b"1e308"),
            _ if !in_string && rest.starts_with(b"NaN") => (3, b"\"NaN\""),
            _ => (1, &rest[..1]),
        };
        in_string ^= *first == b'"';
        standard.extend_from_slice(written);
        rest = &rest[taken..];
    }
    standard
}
