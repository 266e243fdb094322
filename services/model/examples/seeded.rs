//! Writes every seeded checkpoint into a folder of its own.
//!
//! `cargo run -p baton-model --example seeded DIR`

use std::path::PathBuf;

use baton_model::seeded::Seeded;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let dir = PathBuf::from(std::env::args_os().nth(1).ok_or("name the folder to write into")?);
    Ok(Seeded::ALL.iter().try_for_each(|model| model.write(&dir.join(model.name())))?)
}
