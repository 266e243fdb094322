//! The safetensors files of a checkpoint, mapped. The index decides where each tensor comes from:
//! whatever else a shard holds is ignored.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::path::Path;

use bytes::Bytes;
use memmap2::Mmap;
use safetensors::SafeTensors;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::{Error, Result, read_json};

const INDEX: &str = "model.safetensors.index.json";
const SINGLE: &str = "model.safetensors";
const SAMPLE_BYTES: usize = 4096;

/// A tensor as its file describes it.
#[derive(Debug)]
pub(crate) struct Stored {
    pub dtype: safetensors::Dtype,
    pub shape: Vec<usize>,
    pub bytes: Bytes,
}

#[derive(serde::Deserialize)]
struct Index {
    weight_map: HashMap<String, String>,
}

/// Maps every shard and lists the tensors by name. Reads headers only.
pub(crate) fn open(dir: &Path) -> Result<HashMap<String, Stored>> {
    if !dir.join(INDEX).exists() {
        let shard = Shard::open(&dir.join(SINGLE))?;
        let tensors = shard.header.tensors().into_iter();
        return Ok(tensors.map(|(name, info)| (name, shard.stored(info))).collect());
    }
    let index: Index = read_json(&dir.join(INDEX))?;
    let mut tensors = HashMap::with_capacity(index.weight_map.len());
    let mut by_file = BTreeMap::<String, Vec<String>>::new();
    for (name, file) in index.weight_map {
        by_file.entry(file).or_default().push(name);
    }
    for (file, names) in by_file {
        let shard = Shard::open(&dir.join(&file))?;
        for name in names {
            let info = shard.header.info(&name).ok_or_else(|| {
                Error::Checkpoint(format!("{INDEX} places `{name}` in {file}, which lacks it"))
            })?;
            tensors.insert(name, shard.stored(info));
        }
    }
    Ok(tensors)
}

/// Bytes from the middle of the first and the last tensor of each kind, a kind being a name without
/// its numbers. A fine-tune that changes only some kinds of matrix changes these too.
pub(crate) fn samples(tensors: &HashMap<String, Stored>) -> Vec<u8> {
    let mut kinds = BTreeMap::new();
    for name in tensors.keys() {
        // Of two numbers, the longer is the larger.
        let place = (name.len(), name);
        let kind: Vec<_> = name.bytes().filter(|byte| !byte.is_ascii_digit()).collect();
        let [first, last] = kinds.entry(kind).or_insert([place; 2]);
        (*first, *last) = (place.min(*first), place.max(*last));
    }
    let sample = |(_, name): (_, &String)| {
        let bytes = &tensors[name].bytes;
        bytes[bytes.len().saturating_sub(SAMPLE_BYTES) / 2..].iter().take(SAMPLE_BYTES)
    };
    kinds.into_values().flatten().flat_map(sample).copied().collect()
}

struct Shard {
    header: Metadata,
    data: Bytes,
}

impl Shard {
    fn open(path: &Path) -> Result<Self> {
        let file = Bytes::from_owner(map(path).map_err(|cause| Error::unreadable(path, cause))?);
        let (_, header) = SafeTensors::read_metadata(&file).map_err(|cause| {
            Error::unreadable(path, format!("it is damaged or cut short ({cause})"))
        })?;
        Ok(Self { data: file.slice(file.len() - header.data_len()..), header })
    }

    fn stored(&self, info: &TensorInfo) -> Stored {
        let (start, end) = info.data_offsets;
        Stored { dtype: info.dtype, shape: info.shape.clone(), bytes: self.data.slice(start..end) }
    }
}

#[expect(unsafe_code)]
fn map(path: &Path) -> std::io::Result<Mmap> {
    let file = File::open(path)?;
    // SAFETY: the map is read-only, and a checkpoint is not rewritten while it is being served.
    let map = unsafe { Mmap::map(&file) }?;
    // Weights stream faster from huge pages. This is only a hint, which a kernel may refuse.
    #[cfg(target_os = "linux")]
    let _ = map.advise(memmap2::Advice::HugePage);
    Ok(map)
}
