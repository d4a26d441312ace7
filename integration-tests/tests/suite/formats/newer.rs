//! Rewrites each format that `docs/formats.md` lists with a future version and valid checksums, and
//! checks that the server refuses it.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

use super::{FormatFixture, copy, stopped_server};

const MANUAL: &str = include_str!("../../../../docs/formats.md");
const NEWER: u32 = 999;
/// These tags are at the end of their data. Every other tag is at the start.
const SEGMENT_TAGS: [&str; 2] = ["FSEG", "FSEZ"];
/// Each segment of a file starts at a multiple of this.
const SEGMENT_ALIGNMENT: usize = 64;
const CHECKSUM_BYTES: usize = 4;

/// The fixture was written by this build, so this also checks the versions that the manual lists.
pub fn each_is_refused(fixture: &FormatFixture) -> Result<()> {
    let rows = MANUAL.lines().filter(|line| line.starts_with("| `F"));
    let rows: Vec<Vec<_>> = rows
        .map(|row| row.split('|').map(str::trim).collect())
        .collect();
    ensure!(!rows.is_empty(), "the manual lists no format");
    for row in rows {
        let (tag, version) = (row[1].trim_matches('`'), row[2].parse()?);
        is_refused(fixture, tag, version).with_context(|| format!("format {tag}"))?;
    }
    Ok(())
}

fn is_refused(fixture: &FormatFixture, tag: &str, version: u32) -> Result<()> {
    let (cluster, backup) = (stopped_server()?, TempDir::new()?);
    let data = cluster.data_directory(0);
    copy(&fixture.data(), &data, &[])?;
    let refusal = if set_version(&data, tag, version, NEWER)? > 0 {
        let outcome = (cluster.restart(0)).and_then(|()| fixture.check_answers(&cluster));
        cluster.kill(0);
        let refusal = format!("{:#}", outcome.err().context("it was not refused")?);

        // The refusal must have changed nothing: with the version put back, all the data is there.
        set_version(&data, tag, NEWER, version)?;
        cluster.restart(0)?;
        fixture.check_answers(&cluster)?;
        refusal
    } else {
        copy(&fixture.backup(), backup.path(), &[])?;
        if set_version(backup.path(), tag, version, NEWER)? == 0 {
            bail!("this build does not write version {version}");
        }
        fs::remove_dir_all(data)?;
        cluster.restart(0)?;
        let exit = cluster.admin(&["restore", &backup.path().display().to_string()])?;
        cluster.connect()?.execute("CREATE DATABASE shop")?;
        exit.stderr
    };
    let text = format!("has format version {NEWER}, but this build reads up to {version}");
    ensure!(refusal.contains(&text), "{refusal}");
    Ok(())
}

/// Changes the version of each value with this tag in the files under `path`, and counts them.
///
/// A value and its CRC-32 are changed together, which leaves any enclosing CRC-32 valid.
fn set_version(path: &Path, tag: &str, old: u32, new: u32) -> Result<usize> {
    if path.is_dir() {
        let each = fs::read_dir(path)?.map(|entry| set_version(&entry?.path(), tag, old, new));
        return each.sum();
    }
    let mut bytes = fs::read(path)?;
    let mark = [tag.as_bytes(), &old.to_le_bytes()].concat();
    let places = bytes.windows(mark.len()).enumerate();
    let places: Vec<_> = places
        .filter_map(|(at, it)| (it == mark).then_some(at))
        .collect();
    let mut count = 0;
    for at in places {
        let start = match SEGMENT_TAGS.contains(&tag) {
            true => segment_start(&bytes[..at]),
            false => at,
        };
        if let Some(length) = checked_length(&bytes[start..]) {
            bytes[at + tag.len()..at + mark.len()].copy_from_slice(&new.to_le_bytes());
            let (value, rest) = bytes[start..].split_at_mut(length);
            rest[..CHECKSUM_BYTES].copy_from_slice(&crc32fast::hash(value).to_le_bytes());
            count += 1;
        }
    }
    fs::write(path, bytes)?;
    Ok(count)
}

/// Returns where a segment starts, given the bytes of its file up to its tag.
fn segment_start(bytes: &[u8]) -> usize {
    let is_tag = |it: &[u8]| SEGMENT_TAGS.iter().any(|tag| it == tag.as_bytes());
    let previous = bytes.windows(4).rposition(is_tag);
    // The previous segment's tag is followed by a version and a checksum.
    previous.map_or(0, |at| {
        (at + 8 + CHECKSUM_BYTES).next_multiple_of(SEGMENT_ALIGNMENT)
    })
}

/// Returns the length of the shortest prefix that is followed by its own checksum.
fn checked_length(bytes: &[u8]) -> Option<usize> {
    let mut hasher = crc32fast::Hasher::new();
    let last = bytes.windows(1 + CHECKSUM_BYTES).position(|window| {
        hasher.update(&window[..1]);
        window[1..] == hasher.clone().finalize().to_le_bytes()
    });
    last.map(|last| last + 1)
}
