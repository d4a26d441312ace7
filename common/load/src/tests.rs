use std::convert::Infallible;

use axum::http::{HeaderMap, HeaderValue};
use bytes::Bytes;
use freshet_common::schema::ColumnType;
use freshet_common::value::to_text;
use freshet_common::{ColumnId, ErrorKind};
use futures::{Stream, StreamExt, stream};
use rand::prelude::*;

use crate::chunks::chunks;
use crate::csv::{Decoder, ROW_BYTES_MAX};
use crate::options::Options;
use crate::reply::Progress;
use crate::route::write_rows;
use crate::*;

/// Keeps the rows that it is given, as text.
struct Recorder(Vec<String>);

#[async_trait]
impl Load for Recorder {
    fn id(&self) -> WriteId {
        WriteId(1)
    }

    fn columns(&self) -> Vec<Column> {
        vec![
            Column {
                nullable: false,
                ..Column::new(ColumnId(1), "id", ColumnType::Int)
            },
            Column::new(ColumnId(2), "title", ColumnType::Varchar { bytes: 8 }),
            Column::new(ColumnId(3), "day", ColumnType::Date),
        ]
    }

    async fn write(&mut self, columns: Vec<ArrayRef>) -> Result<()> {
        let texts = columns.iter().map(to_text).collect::<Result<Vec<_>>>()?;
        let mut cells: Vec<_> = texts.iter().map(|column| column.iter()).collect();
        for _ in 0..columns[0].len() {
            let row: Vec<_> = cells
                .iter_mut()
                .map(|cell| cell.next().flatten().unwrap_or("NULL"))
                .collect();
            self.0.push(row.join("/"));
        }
        Ok(())
    }

    async fn commit(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

async fn rows_of(
    body: impl Stream<Item = Result<Bytes, impl std::fmt::Display>> + Unpin,
    chunk_bytes: usize,
    separator: &[u8],
) -> Result<Vec<String>> {
    let mut load = Recorder(Vec::new());
    let decoder = Decoder::new(load.columns(), separator);
    let mut progress = Progress::default();
    write_rows(chunks(body, chunk_bytes), decoder, &mut load, &mut progress).await?;
    assert_eq!(progress.written_rows, load.0.len() as u64);
    Ok(load.0)
}

fn in_pieces(
    mut body: &[u8],
    mut size: impl FnMut() -> usize,
) -> impl Stream<Item = Result<Bytes, Infallible>> + Unpin {
    stream::iter(std::iter::from_fn(move || {
        let piece = body.split_off(..size().min(body.len()))?;
        (!piece.is_empty()).then(|| Ok(Bytes::copy_from_slice(piece)))
    }))
}

async fn rows(body: &[u8], separator: &[u8]) -> Result<Vec<String>> {
    rows_of(in_pieces(body, || usize::MAX), 1 << 20, separator).await
}

fn options(name: &'static str, value: &str) -> Result<Options> {
    let mut headers = HeaderMap::new();
    headers.insert(name, HeaderValue::from_bytes(value.as_bytes()).unwrap());
    Options::parse(&headers)
}

#[tokio::test]
async fn nulls_blank_lines_and_line_ends() {
    let body = "\u{feff}1,é,2026-1-2\r\n\r\n\n2,,\n3,\\N,\\N";
    let expected = ["1/é/2026-01-02", "2//NULL", "3/NULL/NULL"];
    assert_eq!(rows(body.as_bytes(), b",").await.unwrap(), expected);
    assert_eq!(rows(b"1||a|b||", b"||").await.unwrap(), ["1/a|b/NULL"]);
    assert_eq!(rows(b"1\xfea\xfe", b"\xfe").await.unwrap(), ["1/a/NULL"]);
    assert_eq!(rows(b"", b",").await.unwrap(), [""; 0]);
}

#[tokio::test]
async fn the_first_bad_row_is_reported() {
    for (row, cause) in [
        (
            &b"x,a,"[..],
            "line 3, column 1: Incorrect value 'x' for column 'id'",
        ),
        (
            b",a,",
            "line 3, column 1: The value of column 'id' (int) cannot be null",
        ),
        (
            b"2,\xff,",
            "line 3, column 2: The value for column 'title' is not UTF-8",
        ),
        (b"2,a,03/04/2026", "line 3, column 3: Incorrect date"),
        (
            b"2;a;",
            "line 3: The row has 1 field but the table has 3 columns",
        ),
        (b"2,a,,,", "line 3: The row has 5 fields"),
    ] {
        let error = rows(&[b"1,a,\n\n", row, b"\nalso bad"].concat(), b",")
            .await
            .unwrap_err();
        assert!(
            error
                .message
                .starts_with(&format!("too many filtered rows: {cause}")),
            "{error}"
        );
    }
}

#[tokio::test]
async fn any_cutting_of_the_body_gives_the_same_outcome() {
    let lines = [
        "1||é中||2026-01-02",
        "22||\\N||",
        "333||\u{feff}||\r",
        "",
        "\r",
    ];
    for seed in 0..200 {
        let mut random = StdRng::seed_from_u64(seed);
        let mut body: Vec<_> = (0..30)
            .map(|_| *lines.choose(&mut random).unwrap())
            .collect();
        let is_bad = random.random_bool(0.3);
        if is_bad {
            body.insert(random.random_range(1..30), "\u{feff}4||a||");
        }
        let body = format!("\u{feff}{}", body.join("\n")).into_bytes();
        let whole = rows(&body, b"||").await;
        assert_eq!(whole.is_err(), is_bad, "seed {seed}");
        let chunk_bytes = random.random_range(1..100);
        let pieces = in_pieces(&body, || random.random_range(1..20));
        assert_eq!(
            rows_of(pieces, chunk_bytes, b"||").await,
            whole,
            "seed {seed}"
        );
    }
}

#[tokio::test]
async fn an_overlong_row_is_refused_before_it_ends() {
    let filler = Bytes::from(vec![b'x'; ROW_BYTES_MAX / 4]);
    let endless = in_pieces(b"1,a,\n2,", || 3).chain(stream::repeat(Ok(filler)));
    let error = rows_of(endless, 1 << 20, b",").await.unwrap_err();
    assert!(
        error
            .message
            .contains("line 2: The row is longer than the limit of 16 MiB"),
        "{error}"
    );
}

#[tokio::test]
async fn a_cut_body_fails() {
    let body = stream::iter([Ok(Bytes::from("1,a,\n")), Err("reset")]);
    assert_eq!(
        rows_of(body, 1, b",").await.unwrap_err().kind,
        ErrorKind::Io
    );
}

#[test]
fn separators_take_escapes() {
    for (header, bytes) in [
        ("", "\t"),
        (r"\t|", "\t|"),
        (r"\x01\x7C", "\x01|"),
        (r"\x0102", "\x01\x02"),
        (r"\", r"\"),
        ("，", "，"),
    ] {
        assert_eq!(
            options("column_separator", header).unwrap().separator,
            bytes.as_bytes()
        );
    }
    assert!(options("column_separator", r"\n").is_err());
}

#[test]
fn headers_are_obeyed_or_refused() {
    let columns = Recorder(Vec::new()).columns();
    let check = |name, value| options(name, value)?.check_columns(&columns);
    for (name, default, other) in [
        ("format", "CSV", "json"),
        ("max_filter_ratio", "0.0", "0.1"),
        ("line_delimiter", r"\x0a", "|"),
        ("where", "", "id > 1"),
        ("columns", "`id`, Title,day", "title,id,day"),
    ] {
        assert_eq!(check(name, default), Ok(()));
        assert_eq!(check(name, other).unwrap_err().kind, ErrorKind::Unsupported);
    }
    assert_eq!(check("x-unknown", "1"), Ok(()));
    assert_eq!(check("timeout", "0").unwrap_err().kind, ErrorKind::Invalid);
}

#[test]
fn labels_are_checked() {
    assert_eq!(check_label("day_1:a-b"), Ok(()));
    assert_eq!(check_label(&options::label(&HeaderMap::new())), Ok(()));
    for label in ["", "a b", "é", &"a".repeat(129)] {
        assert!(check_label(label).is_err(), "{label}");
    }
}
