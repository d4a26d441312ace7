//! `freshet load`: sends a file as a Stream Load.

mod header;

use std::env;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use freshet_env::tls::{self, Authority};
use freshet_load::{Compression, decompress};
use freshet_types::schema::is_same_column_name;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::Value;
use ureq::http::Response;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body, SendBody};
use url::Url;

use crate::cli::{Conventions, Load};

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
    let mut headers = describe(load, &client).with_context(|| name.to_string())?;
    headers.extend(load.label.clone().map(|label| ("label", label)));
    headers.extend(load.time_zone.clone().map(|zone| ("timezone", zone)));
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
    if let Some(lines) = reply["NumberBlankLines"].as_u64() {
        let noun = if lines == 1 { "line" } else { "lines" };
        writeln!(io::stderr(), "Skipped {lines} blank {noun}")?;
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
fn describe(load: &Load, client: &Client) -> Result<Headers> {
    let path = &load.file;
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
        extension @ ("csv" | "tsv" | "txt") => {
            let separator = if extension == "csv" { "," } else { "\t" };
            headers.extend(header::describe(
                &head()?,
                &client.columns()?,
                separator,
                load,
            )?);
            return Ok(headers);
        }
        "json" | "jsonl" | "ndjson" => {
            let head = head()?;
            headers.push(("line_delimiter", escape(line_end(&head))));
            let is_array = head.trim_ascii_start().starts_with(b"[");
            headers.push(("format", "json".into()));
            headers.push(("strip_outer_array", is_array.to_string()));
        }
        "parquet" => headers.push(("format", "parquet".into())),
        "arrow" | "arrows" | "feather" => headers.push(("format", "arrow".into())),
        _ => bail!(
            "the name does not tell the format: it must end in .csv, .tsv, .txt, .json, .jsonl or \
             .ndjson, then perhaps .gz, .bz2, .lz4, .zst or .deflate; or in .parquet, .arrow or \
             .feather"
        ),
    }
    if let Some((flag, _)) = parameters(&load.conventions).next() {
        bail!("--{flag} is only for .csv, .tsv and .txt files");
    }
    if !load.skip_field.is_empty() {
        // `columns` leaves out a skipped column of the table. Any other name is skipped by listing it.
        let (columns, skipped) = (client.columns()?, &load.skip_field);
        let is_in =
            |names: &[String], name: &str| names.iter().any(|it| is_same_column_name(it, name));
        let loaded = columns.iter().filter(|it| !is_in(skipped, it));
        let dropped = skipped.iter().filter(|it| !is_in(&columns, it));
        let fields: Vec<_> = loaded.chain(dropped).map(|it| quote_name(it)).collect();
        headers.push(("columns", fields.join(",")));
    }
    Ok(headers)
}

/// The flags that were given, as parameters of the header `csv_dialect`.
fn parameters(flags: &Conventions) -> impl Iterator<Item = (&'static str, String)> {
    let all = [
        ("null-text", flags.null_text.as_deref().map(escape)),
        ("escapes", flags.escapes.clone()),
        ("quotes", flags.quotes.clone()),
        ("decimal-mark", flags.decimal_mark.clone()),
        ("date-order", flags.date_order.clone()),
    ];
    all.into_iter()
        .filter_map(|(name, value)| Some((name, value?)))
}

/// Old Macs end lines with a carriage return alone.
fn line_end(head: &[u8]) -> &'static str {
    let first_end = head.iter().position(|byte| b"\r\n".contains(byte));
    match first_end.map(|at| &head[at..]) {
        Some([b'\r', next, ..]) if *next != b'\n' => "\r",
        _ => "\n",
    }
}

/// Any text, as a header can carry it.
fn escape(text: &str) -> String {
    text.bytes().map(|byte| format!(r"\x{byte:02x}")).collect()
}

fn quote_name(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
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
    let message = reply["msg"].as_str().or(reply["Message"].as_str());
    // A refused load has no HTTP status of its own.
    if let Some(message) = message.filter(|it| it.starts_with("Access denied")) {
        bail!("{message}; see --user and {PASSWORD_VARIABLE}");
    }
    Ok(reply)
}
