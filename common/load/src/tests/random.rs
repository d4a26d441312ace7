//! Property tests on seeded random input. A failure names its seed.

use freshet_types::ErrorKind;
use rand::prelude::*;

use super::columnar::{files, sample};
use super::text::compress;
use super::*;
use crate::decode::READER_FAILED;

fn each_seed(seeds: u64, mut check: impl FnMut(u64, &mut StdRng)) {
    (0..seeds).for_each(|seed| check(seed, &mut StdRng::seed_from_u64(seed)));
}

fn soup(rng: &mut StdRng, words: &[&str], length_max: usize) -> String {
    let length = rng.random_range(0..=length_max);
    (0..length).map(|_| *words.choose(rng).unwrap()).collect()
}

fn damage(rng: &mut StdRng, file: &mut Vec<u8>) {
    for _ in 0..rng.random_range(1..4) {
        let at = rng.random_range(0..file.len());
        file[at] = *[0, 1, 0x7f, 0xff, rng.random()].choose(rng).unwrap();
    }
    if rng.random_ratio(1, 8) {
        file.truncate(rng.random_range(0..file.len()));
    }
}

#[test]
fn any_text_comes_back_from_its_quoted_form() {
    let words = [
        "a", "é", "\"", ",", "||", "\n", "\r\n", "\\", "\\N", " ", "\t", "<",
    ];
    each_seed(60, |seed, rng| {
        let separator = *[",", "||", "\t"].choose(rng).unwrap();
        let delimiter = *["\n", "\r\n", "<>"].choose(rng).unwrap();
        let escape = *["", "\\"].choose(rng).unwrap();
        // One file is long enough for rows to straddle its chunks.
        let count = if seed == 0 { 60_000 } else { 20 };
        let (mut file, mut expected) = (String::new(), Vec::new());
        for number in 0..count {
            let text = soup(rng, &words, 30);
            let quoted = match escape {
                "" => text.replace('"', "\"\""),
                _ => text.replace('\\', "\\\\").replace('"', "\\\""),
            };
            file += &format!("{number}{separator}\"{quoted}\"{separator}{delimiter}");
            expected.push(format!("{number}|{text}|NULL"));
        }
        let [separator, delimiter] =
            [separator, delimiter].map(|it| it.escape_default().to_string());
        let headers = [
            ("column_separator", &*separator),
            ("line_delimiter", &delimiter),
            ("enclose", "\""),
            ("escape", escape),
        ];
        assert!(load(&headers, file) == Ok(expected), "seed {seed}");
    });
}

#[test]
fn no_headers_and_no_text_make_the_decoder_fail_by_itself() {
    #[rustfmt::skip]
    let headers: [(_, &[_]); 13] = [
        ("format", &["csv", "csv_with_names", "json", "json"]),
        ("csv_dialect", &["spreadsheet"]),
        ("column_separator", &[",", ",,", r"\r", r"\xc3", "1"]),
        ("line_delimiter", &[r"\r\n", "}", r"\xa9", "11"]),
        ("enclose", &["\"", "1"]),
        ("escape", &["\\", "\""]),
        ("skip_lines", &["1", "18446744073709551615"]),
        ("strip_outer_array", &["true"]),
        ("jsonpaths", &[r#"["$", "$.a[0]", "$.a.b"]"#]),
        ("strict_mode", &["false"]),
        ("max_filter_ratio", &["1", "0.5"]),
        ("timeout", &["5"]),
        ("merge_type", &["delete"]),
    ];
    let junk = [
        "\\", "x", r"\x", "0", "é", "[\"", "$", ".", "\"]", "[", "-", "1e999", "\"",
    ];
    #[rustfmt::skip]
    let words = [
        ",", ",", "\t", "\n", "\n", "\r", "\"", "\\", "\\N", "1", "234", ".", "é", "\u{a0}", "\u{feff}",
        "{", "}", "[", "]", "\"a\":", "{\"b\":\"\\ud800\"}", "null", " ", "-", "E+",
    ];
    each_seed(1500, |seed, rng| {
        let mut chosen = Vec::new();
        for (name, values) in headers {
            match rng.random_range(0..60) {
                0 => chosen.push((name, soup(rng, &junk, 6))),
                1..25 => chosen.push((name, values.choose(rng).unwrap().to_string())),
                _ => {}
            }
        }
        let chosen: Vec<_> = chosen
            .iter()
            .map(|(name, value)| (*name, &**value))
            .collect();
        let mut file = (soup(rng, &words, 60) + "\n").into_bytes();
        if rng.random_ratio(1, 4) {
            damage(rng, &mut file);
        }
        if let Err(error) = load(&chosen, file) {
            let is_ours = error.kind == ErrorKind::Internal || error.message == READER_FAILED;
            assert!(!is_ours, "seed {seed}: {error}");
        }
    });
}

#[test]
fn deep_json_is_a_bad_value() {
    let nested = "[".repeat(2000) + &"]".repeat(2000);
    let (format, file) = (
        options(&[("format", "json")]).unwrap().format,
        format!("{{\"a\": {nested}}}"),
    );
    let (rows, _) = decode(
        format,
        ErrorTolerance::NONE,
        &[ColumnType::Json],
        file.as_bytes(),
    );
    assert_refused(rows, "line 1: Invalid JSON text");
}

#[test]
fn a_damaged_file_loads_or_is_refused() {
    let compressed = crate::Compression::NAMES.map(|(name, _)| {
        let format = options(&[("compress_type", name)]).unwrap().format;
        (format, compress(name, &b"1\tabc\t2.5\n".repeat(9)))
    });
    let columnar = files(&sample());
    let types = [&TYPES[..], &[ColumnType::Json, ColumnType::Date]].concat();
    each_seed(1500, |seed, rng| {
        let (files, types) = match rng.random_ratio(1, 4) {
            true => (&compressed[..], &TYPES[..]),
            false => (&columnar[..], &types[..]),
        };
        let (format, mut file) = files.choose(rng).unwrap().clone();
        damage(rng, &mut file);
        if let (Err(error), _) = decode(format, ErrorTolerance::NONE, types, &file) {
            assert_ne!(error.kind, ErrorKind::Internal, "seed {seed}: {error}");
        }
    });
}
