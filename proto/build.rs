use std::path::PathBuf;
use std::{env, fs};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=freshet");
    let files = ["admin", "backend", "frontend", "group", "load", "stages"];
    let files = protox::compile(files.map(|name| format!("freshet/{name}.proto")), ["."])?;
    tonic_prost_build::configure()
        .bytes(".")
        .message_attribute(".freshet.admin", "#[derive(serde::Serialize)]")
        .compile_fds(files)?;

    let mut admin = protox::Compiler::new(["."])?;
    admin.include_source_info(true);
    admin.open_file("freshet/admin.proto")?;
    let path = PathBuf::from(env::var("OUT_DIR")?).join("admin.descriptors");
    Ok(fs::write(path, admin.encode_file_descriptor_set())?)
}
