//! `freshet load`: works out a file's format from its name and its first bytes, and sends it to a
//! frontend as a Stream Load.

mod args;
mod client;
mod csv_header;

use std::fs::File;
use std::io::{self, BufReader, Read, Write};

use anyhow::{Context, Result, bail, ensure};
use freshet_load::{Compression, decompress};
use freshet_types::schema::is_same_column_name;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use args::CsvDialectArgs;
pub use args::LoadArgs;
use client::StreamLoadClient;

/// How much of a file is read to detect its format. A CSV header must lie within it.
const HEAD_BYTES: u64 = 1 << 20;
const PROGRESS: &str = "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";

type HttpHeaders = Vec<(&'static str, String)>;

pub fn run(load: &LoadArgs) -> Result<()> {
    let client = StreamLoadClient::new(load)?;
    let name = load.file.display();
    let file = File::open(&load.file).with_context(|| format!("cannot read {name}"))?;
    let metadata = file.metadata()?;
    // A pipe would not do: the start of the file is read twice, and its length is sent first.
    ensure!(
        metadata.is_file(),
        "{name} is not a regular file; save it as one first"
    );
    let bytes = metadata.len();
    let mut headers = format_headers(load, &client).with_context(|| name.to_string())?;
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

/// Returns the Stream Load headers that tell the server how to read the file.
fn format_headers(load: &LoadArgs, client: &StreamLoadClient) -> Result<HttpHeaders> {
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
    let mut headers = HttpHeaders::new();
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
            headers.extend(csv_header::format_headers(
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
    if let Some((flag, _)) = dialect_parameters(&load.dialect).next() {
        bail!("--{flag} is only for .csv, .tsv and .txt files");
    }
    if !load.skip_field.is_empty() {
        // To skip a column of the table, leave it out of the `columns` header. To skip a field that
        // is not a column, list it there.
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

/// Returns the dialect flags that were given, as parameters of the `csv_dialect` header.
fn dialect_parameters(flags: &CsvDialectArgs) -> impl Iterator<Item = (&'static str, String)> {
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

/// Detects the line delimiter. Files from old Macs end lines with a carriage return alone.
fn line_end(head: &[u8]) -> &'static str {
    let first_end = head.iter().position(|byte| b"\r\n".contains(byte));
    match first_end.map(|at| &head[at..]) {
        Some([b'\r', next, ..]) if *next != b'\n' => "\r",
        _ => "\n",
    }
}

/// Hex-escapes every byte, so that an HTTP header can carry any text.
fn escape(text: &str) -> String {
    text.bytes().map(|byte| format!(r"\x{byte:02x}")).collect()
}

fn quote_name(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}
