fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=freshet");
    let files = ["backend", "frontend", "group"].map(|name| format!("freshet/{name}.proto"));
    let files = protox::compile(files, ["."])?;
    tonic_prost_build::configure()
        .bytes(".")
        .compile_fds(files)?;
    Ok(())
}
