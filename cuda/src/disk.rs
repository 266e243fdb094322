//! The disposable cache of kernels and tactics.
//!
//! A file is named by the hash of all that went into it and starts with the hash of its contents,
//! so a stale or damaged one is never used. It is written aside and renamed, so workers may race.

use std::io::Write;
use std::path::Path;

use baton_model::Result;
use sha2::{Digest, Sha256};

/// What `make` gave for `key`, now or in an earlier run.
pub fn cached(kind: &str, key: &str, make: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    match dirs::cache_dir() {
        Some(folder) => cached_in(&folder.join("baton").join(kind), key, make),
        None => make(),
    }
}

fn cached_in(folder: &Path, key: &str, make: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    let path = folder
        .join(Sha256::digest(key).iter().map(|byte| format!("{byte:02x}")).collect::<String>());
    let file = std::fs::read(&path).unwrap_or_default();
    if let Some((hash, contents)) = file.split_at_checked(Sha256::output_size())
        && Sha256::digest(contents)[..] == *hash
    {
        return Ok(contents.to_vec());
    }
    let contents = make()?;
    let write = || {
        std::fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&[&Sha256::digest(&contents)[..], &contents].concat())?;
        file.persist(&path).map_err(|error| error.error)
    };
    if let Err(error) = write() {
        tracing::warn!("{} could not be cached: {error}", path.display());
    }
    Ok(contents)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_result_is_made_once_for_its_key_unless_its_file_is_damaged() {
        let folder = tempfile::tempdir().unwrap();
        let get = |key, made: &str| cached_in(folder.path(), key, || Ok(made.into())).unwrap();
        assert_eq!(get("key", "first"), b"first");
        assert_eq!(get("key", "second"), b"first");

        let path = std::fs::read_dir(&folder).unwrap().next().unwrap().unwrap().path();
        let whole = std::fs::read(&path).unwrap();
        for kept in [0, 10, whole.len() - 1] {
            std::fs::write(&path, &whole[..kept]).unwrap();
            assert_eq!(get("key", "mended"), b"mended");
        }
        assert_eq!(get("other key", "third"), b"third");
    }
}
