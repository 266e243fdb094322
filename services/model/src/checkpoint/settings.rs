//! `config.json` as a table of keys, read one at a time so that an error can name its key.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{Error, Result, read_json};

/// Larger than any size in a real model, and small enough that products of sizes cannot overflow.
pub(crate) const MAX_SIZE: usize = 1 << 24;

/// Where NVIDIA's Model Optimizer describes a quantisation, of which `config.json` may say nothing.
pub const QUANTIZATION_FILE: &str = "hf_quant_config.json";

/// A JSON object in which a null counts as absent.
#[derive(Debug, Default, serde::Deserialize)]
pub(crate) struct Settings(Map<String, Value>);

impl Settings {
    /// Reads `config.json`. Keys of a nested `text_config` win over those at the top.
    pub fn read(dir: &Path) -> Result<Self> {
        if dir.join(QUANTIZATION_FILE).exists() {
            let described: Value = read_json(&dir.join(QUANTIZATION_FILE))?;
            let method = &described["quantization"]["quant_algo"];
            let refusal = format!("{QUANTIZATION_FILE}: ModelOpt's {method} is not supported");
            return Err(Error::Checkpoint(refusal));
        }
        let mut settings: Self = read_json(&dir.join("config.json"))?;
        let Self(text) = settings.get("text_config")?.unwrap_or_default();
        settings.0.extend(text);
        Ok(settings)
    }

    /// A copy in which a family's defaults stand for the keys that are absent.
    pub fn or<const N: usize>(&self, defaults: [(&str, Value); N]) -> Self {
        let present = self.0.clone().into_iter().filter(|(_, value)| !value.is_null());
        Self(defaults.into_iter().map(|(key, value)| (key.into(), value)).chain(present).collect())
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.0.get(key).filter(|value| !value.is_null());
        value
            .map(T::deserialize)
            .transpose()
            .map_err(|cause| invalid(key, format!("is malformed: {cause}")))
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| invalid(key, "is missing"))
    }

    /// A count or a width that must be present.
    pub fn size(&self, key: &str) -> Result<usize> {
        match self.require(key)? {
            size @ 1..=MAX_SIZE => Ok(size),
            size => Err(invalid(key, format!("is {size}, not between 1 and {MAX_SIZE}"))),
        }
    }

    /// A count or a width that has a default.
    pub fn size_or(&self, key: &str, default: usize) -> Result<usize> {
        self.get::<Value>(key)?.map_or(Ok(default), |_| self.size(key))
    }

    /// A finite number above zero, which must be present if there is no default.
    pub fn positive(&self, key: &str, default: Option<f32>) -> Result<f32> {
        match self.get(key)?.or(default) {
            Some(number) if number > 0.0 && number.is_finite() => Ok(number),
            Some(number) => Err(invalid(key, format!("is {number}, not a finite number above 0"))),
            None => Err(invalid(key, "is missing")),
        }
    }

    /// Refuses any value of `key` but the one that is implemented.
    pub fn only(&self, key: &str, supported: impl Into<Value>) -> Result<()> {
        let supported = supported.into();
        let same = |value: &Value| match (value.as_f64(), supported.as_f64()) {
            (Some(a), Some(b)) => a == b,
            _ => *value == supported,
        };
        match self.get::<Value>(key)? {
            Some(value) if !same(&value) => {
                Err(invalid(key, format!("is {value}, but only {supported} is supported")))
            }
            _ => Ok(()),
        }
    }
}

/// The error for a key of `config.json`.
pub(crate) fn invalid(key: &str, problem: impl std::fmt::Display) -> Error {
    Error::Checkpoint(format!("config.json: `{key}` {problem}"))
}
