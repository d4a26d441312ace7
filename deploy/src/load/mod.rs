//! `freshet load`: sends a file as a Stream Load.

mod header;

use std::env;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use freshet_common::tls::{self, Authority};
use freshet_load::{Compression, decompress};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::Value;
use ureq::http::{Response, StatusCode};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body, SendBody};
use url::Url;

use crate::cli::Load;

pub const PASSWORD_VARIABLE: &str = "FRESHET_PASSWORD";
/// The start of a file, in which its header must lie.
const HEAD_BYTES: u64 = 1 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than a frontend takes to say that its cluster is down.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
const PROGRESS: &str = "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";

type Headers = Vec<(&'static str, String)>;

pub fn run(load: &Load) -> Result<()> {
    let client = Client::new(load)?;
    let name = load.file.display();
    let file = File::open(&load.file).with_context(|| format!("cannot read {name}"))?;
    let metadata = file.metadata()?;
    // Its start is read twice, and its length is sent ahead.
    ensure!(
        metadata.is_file(),
        "{name} is not a regular file; save it as one first"
    );
    let bytes = metadata.len();
    let mut headers = describe(&load.file, &client).with_context(|| name.to_string())?;
    headers.extend(load.label.clone().map(|label| ("label", label)));
    headers.push(("timeout", load.timeout.to_string()));
    headers.push(("content-length", bytes.to_string()));

    let progress = ProgressBar::new(bytes)
        .with_style(ProgressStyle::with_template(PROGRESS)?)
        .with_finish(ProgressFinish::AndClear);
    let reply = client.send(&headers, progress.wrap_read(file), load.timeout);
    progress.finish_and_clear();
    let reply = reply?;
    let message = reply["Message"].as_str().unwrap_or_default();
    let label = reply["Label"].as_str().unwrap_or_default();
    match reply["ExistingJobStatus"].as_str() {
        Some("FINISHED") => {
            return Ok(writeln!(io::stdout(), "Already loaded with label {label}")?);
        }
        Some(_) => {
            bail!("another load with label {label} has not ended; wait, and repeat this one")
        }
        None => {}
    }
    if reply["Status"] != "Success" {
        bail!(
            "{name}: {}",
            message.trim_start_matches("too many filtered rows: ")
        );
    }
    let (rows, table) = (&reply["NumberLoadedRows"], &load.table);
    let noun = if *rows == 1 { "row" } else { "rows" };
    writeln!(
        io::stdout(),
        "Loaded {rows} {noun} into {}.{}",
        table.database,
        table.table
    )?;
    Ok(())
}

/// The headers that say how to read a file.
fn describe(path: &Path, client: &Client) -> Result<Headers> {
    let name = path
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .to_lowercase();
    let mut extensions = name.split('.').skip(1).collect::<Vec<_>>();
    let compression = Compression::NAMES.into_iter().find(|(name, _)| {
        extensions
            .last()
            .is_some_and(|last| last == name || (*last, *name) == ("zst", "zstd"))
    });
    let mut headers = Headers::new();
    if let Some((name, _)) = compression {
        extensions.pop();
        headers.push(("compress_type", name.into()));
    }
    let head = || {
        let file = BufReader::new(File::open(path)?);
        let mut head = Vec::new();
        let text = decompress(file, compression.map(|(_, compression)| compression))?;
        text.take(HEAD_BYTES).read_to_end(&mut head)?;
        anyhow::Ok(
            head.strip_prefix("\u{feff}".as_bytes())
                .unwrap_or(&head)
                .to_vec(),
        )
    };
    match extensions.pop().unwrap_or_default() {
        "csv" | "tsv" | "txt" => headers.extend(header::describe(&head()?, &client.columns()?)?),
        "json" | "jsonl" | "ndjson" => {
            let is_array = head()?.trim_ascii_start().starts_with(b"[");
            headers.push(("format", "json".into()));
            headers.push(("strip_outer_array", is_array.to_string()));
        }
        "parquet" => headers.push(("format", "parquet".into())),
        "arrow" | "arrows" => headers.push(("format", "arrow".into())),
        _ => bail!(
            "the name does not tell the format: it must end in .csv, .tsv, .txt, .json, .jsonl or \
             .ndjson, then perhaps .gz, .bz2, .lz4, .zst or .deflate; or in .parquet or .arrow"
        ),
    }
    Ok(headers)
}

/// Calls the routes of one table.
struct Client {
    agent: Agent,
    /// Up to the table's name.
    url: Url,
    authorization: String,
}

impl Client {
    fn new(load: &Load) -> Result<Self> {
        let mut config = Agent::config_builder()
            .proxy(None)
            .http_status_as_error(false)
            .timeout_global(Some(ANSWER_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT));
        let mut scheme = "http";
        if let Some(path) = &load.login.tls_ca {
            let trusted = Authority::read(path)?;
            let roots = trusted.certificates.iter();
            let roots = roots.map(|der| Certificate::from_der(der).to_owned());
            let tls = TlsConfig::builder()
                .unversioned_rustls_crypto_provider(tls::provider())
                .root_certs(RootCerts::from(roots));
            (config, scheme) = (config.tls_config(tls.build()), "https");
        }
        let (host, port) = (&load.login.host, load.http_port);
        let url = Url::parse(&format!("{scheme}://{host}:{port}/api"));
        let mut url = url.with_context(|| format!("{host} is not a host's name or address"))?;
        (url.path_segments_mut().expect("it has a host"))
            .extend([&load.table.database, &load.table.table]);
        let password = env::var(PASSWORD_VARIABLE).unwrap_or_default();
        let credentials = BASE64_STANDARD.encode(format!("{}:{password}", load.login.user));
        Ok(Self {
            agent: config.build().into(),
            url,
            authorization: format!("Basic {credentials}"),
        })
    }

    fn columns(&self) -> Result<Vec<String>> {
        let request = self.agent.get(format!("{}/_schema", self.url));
        let response = request.header("authorization", &self.authorization).call();
        let reply = read(response.with_context(|| self.unreachable())?)?;
        ensure!(
            reply["code"] == 0,
            "{}",
            reply["msg"].as_str().unwrap_or_default()
        );
        let columns = reply["data"]["properties"].as_array().into_iter().flatten();
        Ok(columns
            .filter_map(|column| Some(column["name"].as_str()?.to_owned()))
            .collect())
    }

    /// It asks for no redirect, since backends may be out of a client's reach.
    fn send(&self, headers: &Headers, mut file: impl Read, seconds: u64) -> Result<Value> {
        let patience = Duration::from_secs(seconds).saturating_add(ANSWER_TIMEOUT);
        let request = self.agent.put(format!("{}/_stream_load", self.url));
        let mut request = request.config().timeout_global(Some(patience)).build();
        for (name, value) in headers {
            request = request.header(*name, value.as_bytes());
        }
        let request = request.header("authorization", &self.authorization);
        match request.send(SendBody::from_reader(&mut file)) {
            Err(ureq::Error::Io(cause)) if cause.kind() == io::ErrorKind::ConnectionRefused => {
                Err(cause).context(self.unreachable())
            }
            sent => {
                read(sent.context("the load got no answer, so it may or may not have committed")?)
            }
        }
    }

    fn unreachable(&self) -> String {
        let address = self.url.authority();
        format!("nothing was loaded: cannot reach a frontend at {address}")
    }
}

fn read(mut response: Response<Body>) -> Result<Value> {
    let (status, text) = (response.status(), response.body_mut().read_to_string()?);
    let reply: Value = serde_json::from_str(&text)
        .ok()
        .with_context(|| format!("the answer is not a frontend's: {status} {text:.200}"))?;
    if matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
        let message = reply["msg"].as_str().or(reply["Message"].as_str());
        bail!(
            "{}; see --user and {PASSWORD_VARIABLE}",
            message.unwrap_or_default()
        );
    }
    Ok(reply)
}
