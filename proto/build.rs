//! Generates Rust from every definition in `baton/v1`, with no need of `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=baton");
    let files = fs::read_dir("baton/v1")?.map(|entry| Ok(entry?.path()));
    let mut files = files.collect::<Result<Vec<_>, std::io::Error>>()?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == "proto"));
    files.sort();
    let definitions = protox::compile(&files, ["."])?;
    let builder = tonic_prost_build::configure().bytes(".baton.v1.cluster.Piece");
    let builder = builder.boxed(".baton.v1.cluster.Submit.rules");
    builder.include_file("packages.rs").compile_fds(definitions)?;

    let public = files.iter().filter(|file| file.ends_with("inference.proto"));
    let mut compiler = protox::Compiler::new(["."])?;
    compiler.include_source_info(true).include_imports(true).open_files(public)?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    Ok(fs::write(out.join("inference.bin"), compiler.encode_file_descriptor_set())?)
}
