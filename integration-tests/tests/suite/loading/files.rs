//! Loads files as other programs write them. Each file either loads exactly the expected rows, or
//! is refused with the reason and loads nothing.

use std::fs;

use anyhow::{Context, Result, ensure};
use freshet_integration_tests::Database;

use super::command::load_into;

/// The file's name followed by any flags; its text; and either its rows or a part of the error.
type FileCase<'a> = (&'a str, &'a str, Result<&'a [&'a str], &'a str>);

/// Loads each case into an empty table `t`, which has `id` and `columns`.
fn check(database: &Database, columns: &str, select: &str, cases: &[FileCase]) -> Result<()> {
    let (mut client, directory) = (database.connect()?, tempfile::tempdir()?);
    client.execute("DROP TABLE IF EXISTS t")?;
    client.execute(&format!("CREATE TABLE t (id INT, {columns})"))?;
    for (arguments, text, expected) in cases {
        let arguments: Vec<_> = arguments.split(' ').collect();
        let path = directory.path().join(arguments[0]);
        fs::write(&path, text)?;
        let exit = load_into(database, "t", &path, &arguments[1..])?;
        let is_as_expected = match expected {
            Ok(_) => exit.status.success(),
            Err(cause) => exit.status.code() == Some(1) && exit.stderr.contains(cause),
        };
        ensure!(
            is_as_expected,
            "{text:?} should give {expected:?}: {exit:?}"
        );
        let query = format!("SELECT {select} FROM t ORDER BY id");
        let rows = client.expect_rows(&query, expected.unwrap_or_default());
        rows.with_context(|| format!("{arguments:?} with {text:?}"))?;
        client.execute("TRUNCATE TABLE t")?;
    }
    Ok(())
}

#[rustfmt::skip]
pub fn separated_text_is_read_or_refused(database: &Database) -> Result<()> {
    check(database, "home_town STRING", "home_town", &[
        ("a.csv", "id,homeTown\r1,Köln\r2,Oslo\n", Ok(&["Köln", "Oslo"])),
        ("a.csv", "Title\r\r\nid,Home-Town\r\r\n1,Köln\r\r\n", Ok(&["Köln"])),
        ("a.csv", "\u{feff},home_town\n0,Köln\n\u{feff},home_town\n0,Oslo\n", Err("line 3: The row repeats the header")),
        ("a.csv", "id,home_town,zip\n1,Köln,50667\n", Err("--skip-field")),
        ("a.csv --skip-field=ZIP", "id,home_town,zip\n1,Köln,50667\n", Ok(&["Köln"])),
        ("a.csv", "id,home_town\n1,\"a \\\"b\\\"\"\n", Err("--escapes backslash")),
        ("a.csv --escapes=backslash", "id,home_town\n1,\"a \\\"b\\\"\"\n", Ok(&["a \"b\""])),
        ("a.csv --null-text=", "id,home_town\n1,\n2,\"\"\n", Ok(&["NULL", "(empty)"])),
        ("a.csv", "id,home_town,zip\n1,a,x\nid,home_town\n3,c\n", Err("line 1: The line names columns")),
        ("a.csv", "id,zip\n1,x\nid\n3\n", Err("and so does line 3")),
        ("a.csv", "Id,7\nid,home_town\n3,c\n", Ok(&["c"])),
        // R quotes all text, and leaves only NULL bare.
        ("a.csv", "\"\",\"id\",\"home_town\"\n\"1\",1,NA\n", Err("--null-text NA")),
        ("a.csv", "id,home_town\n1,NA\n2,\"x\"\n", Err("--null-text NA")),
        ("a.csv", "id,home_town\nNA,x\n", Err("--null-text NA")),
        ("a.csv --null-text=NA", "id,home_town\n1,NA\n2,\"NA\"\n", Ok(&["NULL", "NA"])),
        ("a.csv", "id,home_town\n1,NA\n2,\"a, b\"\n", Ok(&["NA", "a, b"])),
        ("a.csv", "\"id\",home_town\n1,NA\n2,NO\n", Ok(&["NA", "NO"])),
    ])?;
    check(database, "total DOUBLE", "total", &[
        ("a.txt", "id\ttotal\n1\t7.5\n2\t1.234\n", Ok(&["7.5", "1.234"])),
        ("a.txt", "id\ttotal\n1\t1.234\n2\t7,5\n", Err("line 2, column 2: The value '1.234'")),
        ("a.txt --decimal-mark=comma", "id\ttotal\n1\t1.234\n2\t7,5\n", Ok(&["1234", "7.5"])),
        ("a.csv", "id,total\n1,\"1,234\"\n", Err("--decimal-mark")),
        ("a.csv --decimal-mark=point", "id,total\n1,\"1,234\"\n", Ok(&["1234"])),
        ("a.csv --decimal-mark=point", "id,total\n1,\"7,5\"\n", Err("Incorrect value '7,5'")),
        ("a.csv --null-text=NA", "id,total\n1,NA\n", Ok(&["NULL"])),
    ])?;
    check(database, "code BIGINT, paid BOOLEAN", "code, paid", &[
        ("a.csv", "id,code,paid\n1,3.0,t\n2,1.5e+07,No\n", Ok(&["3 | 1", "15000000 | 0"])),
        ("a.csv", "id,code\n1,1.2345678901234568e+18\n", Err("drop digits")),
        ("a.csv", "id,code\n1,9007199254740994.0\n", Err("drop digits")),
        ("a.csv", "id;code\n1;4,11111E+15\n", Err("drop digits")),
        ("a.csv", "id,code\n1,1.234E+03\n2,−5\n", Ok(&["1234 | NULL", "-5 | NULL"])),
        ("a.csv", "id,code\n1,1E+12\n", Err("drop digits")),
        ("a.csv", "id,code\n1,1.23457e+11\n", Err("drop digits")),
        ("a.csv", "id,code\n1,1.23457e+06\n", Err("drop digits")),
    ])?;
    check(database, "code DECIMAL(38, 0), total DECIMAL(38, 2)", "total", &[
        ("a.csv", "id,code\n1,12345678901234568.0\n", Err("drop digits")),
        ("a.json", r#"{"total": 1.2345678901234568e+22}"#, Err("lost digits")),
        ("a.json", r#"{"total": 12345678901234567.25}"#, Ok(&["12345678901234567.25"])),
    ])?;
    check(database, "seen DATETIME", "seen", &[
        ("a.csv", "id,seen\n1,25.12.2026\n2,12/25/2026 1:02 PM\n3,\"Mar 4, 2026\"\n",
            Ok(&["2026-12-25 00:00:00", "2026-12-25 13:02:00", "2026-03-04 00:00:00"])),
        ("a.csv", "id,seen\n1,3/4/2026 05:06\n", Err("--date-order")),
        ("a.csv --date-order=dmy", "id,seen\n1,3/4/2026 05:06\n", Ok(&["2026-04-03 05:06:00"])),
        ("a.csv --date-order=mdy", "id,seen\n1,25/12/2026\n", Err("Incorrect date")),
        ("a.csv --date-order=dmy", "id,seen\n1,25/12/26\n", Err("Incorrect date")),
    ])
}

/// Exports from `mysql --batch` and PostgreSQL's COPY are separated by tabs, as a spreadsheet's can
/// be, so some files are ambiguous.
#[rustfmt::skip]
pub fn database_exports_are_not_guessed_at(database: &Database) -> Result<()> {
    const SHOWN: &str = "REPLACE(REPLACE(note, '\\n', '<LF>'), '\\t', '<TAB>'), note IS NULL";
    let (escaped, stray) = ("id\tnote\n1\ta\\nb\\tc\\\\d\n", "id\tnote\n1\t\"big\n2\t12\"\n");
    check(database, "note STRING, qty INT", SHOWN, &[
        ("a.tsv", "id\tnote\tqty\n1\t\\N\tNULL\n2\t\"NULL\"\t\\N\n", Err("--quotes")),
        ("a.tsv", "id\tnote\tqty\n1\t\\N\tNULL\n", Ok(&["NULL | 1"])),
        ("a.tsv", "id\tnote\n1\tNULL\n", Err("--null-text")),
        ("a.tsv --null-text=NULL", "id\tnote\n1\tNULL\n", Ok(&["NULL | 1"])),
        ("a.tsv --null-text=\\N", "id\tnote\n1\tNULL\n", Ok(&["NULL | 0"])),
        ("a.csv", "id,note\n1,\"NULL\"\n", Ok(&["NULL | 0"])),
        ("a.tsv", escaped, Err("--escapes")),
        ("a.tsv", "note\na\\nb\n", Err("--escapes")),
        ("a.tsv --escapes=backslash", escaped, Ok(&["a<LF>b<TAB>c\\d | 0"])),
        ("a.tsv --escapes=none", escaped, Ok(&["a\\nb\\tc\\\\d | 0"])),
        // No export writes a lone backslash before a `U`, so this file cannot be using escapes.
        ("a.tsv", "id\tnote\n1\tC:\\temp\n2\tC:\\Users\n", Ok(&["C:\\temp | 0", "C:\\Users | 0"])),
        ("a.tsv", stray, Err("--quotes")),
        ("a.tsv --quotes=none", stray, Ok(&["\"big | 0", "12\" | 0"])),
        ("a.tsv --quotes=double", stray, Ok(&["big<LF>2<TAB>12 | 0"])),
        ("a.tsv", "id\tnote\n1\t\"Hello, world\"\n", Err("--quotes")),
        ("a.txt", "id\tnote\r\n1\t\"Hello, world\"\r\n", Ok(&["Hello, world | 0"])),
        ("a.txt", "id\tnote\n1\t\"a\"\n2\t\"b\nc\"\n", Ok(&["a | 0", "b<LF>c | 0"])),
        ("a.txt", "\"id\"\t\"note\"\n1\t\"a\"\n", Ok(&["a | 0"])),
    ])
}

#[rustfmt::skip]
pub fn json_is_read_or_refused(database: &Database) -> Result<()> {
    check(database, "unit_price BIGINT, state STRING", "unit_price, state", &[
        ("a.json", r#"[{"id": 1, "Unit Price": 7}, {"id": 2, "unitPrice": 8}]"#, Ok(&["7 | NULL", "8 | NULL"])),
        ("a.json", r#"{"unitPrice": 8, "unit_price": 7, "zip": 1}"#, Ok(&["7 | NULL"])),
        ("a.json", r#"{"unitPrice": 8, "Unit Price": 7}"#, Err("Both 'unitPrice' and 'Unit Price'")),
        ("a.json", r#"{"id": 1, "Unit Price (EUR)": 7}"#, Err("but 'Unit Price (EUR)' is")),
        ("a.json", r#"{"id": 1, "states": "x"}"#, Err("--skip-field")),
        ("a.json --skip-field=states", r#"{"id": 1, "states": "x"}"#, Ok(&["NULL | NULL"])),
        // The second row shows that the two names differ on purpose.
        ("a.json", r#"[{"id": 1, "states": "x"}, {"id": 2, "states": "x", "state": "y"}]"#, Ok(&["NULL | NULL", "NULL | y"])),
        ("a.json", r#"{"id": 1, "unit": {"price": 7}}"#, Err("but 'unit.price' is")),
        ("a.json", r#"{"id": 77, "results": [{"id": 1, "state": "x"}]}"#, Err("but 'results.state' is")),
        ("a.json", r#"{"state": {"0": "x", "1": "y"}}"#, Err("by column")),
        ("a.json", r#"{"id": [1, 2], "state": ["x", "y"]}"#, Err("by column")),
        ("a.json", r#"{"state": {"a": 1}}"#, Ok(&[r#"NULL | {"a": 1}"#])),
        ("a.json", "{\r\n  \"id\": 1,\r\n  \"state\": \"}\"\r\n}\r\n{\n  \"id\": 2\n}\n", Ok(&["NULL | }", "NULL | NULL"])),
        ("a.json", "{\"id\": 1,\n \"state\": \"x\"}\n", Err("one object on each line")),
        ("a.json", r#"{"unit_price": 1.23456789e+18}"#, Err("lost digits")),
        ("a.json", r#"{"id": 1, "home.state": "x"}"#, Err("but 'home.state' is")),
        ("a.jsonl", "{\"id\": 1, \"state\": \"x\"}\r  \r{\"id\": 2}\n", Ok(&["NULL | x", "NULL | NULL"])),
        ("a.jsonl", r#"{"unit_price": NaN}"#, Err("at 'NaN}'")),
        ("a.json --quotes=none", "{}", Err("--quotes is only for")),
    ])
}

#[rustfmt::skip]
pub fn nested_namesakes_are_found_in_any_row(database: &Database) -> Result<()> {
    let late = r#"{"id": 1, "addr": {"zip": 1}}"#.repeat(40).replace("}{", "}\n{")
        + "\n{\"id\": 2, \"addr\": {\"zip\": 1, \"city\": \"Oslo\"}}";
    let deep = r#"{"id": 1, "a": {"b": [[{}, {"x": "\"}", "c": {"d": {"\u0063ity": 1}}}]]}}"#;
    // The padding puts the two rows in pieces of the file that are decoded separately.
    let apart = format!("{{\"id\": 1, \"boss\": {{\"city\": \"x\"}}, \"pad\": \"{0}\"}}\n\
        {{\"id\": 2, \"city\": \"y\", \"pad\": \"{0}\"}}\n", " ".repeat(900_000));
    check(database, "unit_price INT, city STRING", "city", &[
        ("a.json", &late, Err("line 41: Column 'city' is not in the file, but 'addr.city' is")),
        ("a.json", r#"{"id": 1, "lines": [{"sku": 1}, {"unit_price": 2}]}"#, Err("'lines.unit_price'")),
        ("a.json", r#"{"id": 1, "order": {"unit_prices": 2}}"#, Err("'order.unit_prices'")),
        ("a.json", r#"{"id": 1, "Sales[Unit Price]": 2}"#, Err("'Sales[Unit Price]'")),
        ("a.json", deep, Err("'a.b.c.d.city'")),
        ("a.json --skip-field=a.b.c.d.city", deep, Ok(&["NULL"])),
        ("a.json --skip-field=A.b", deep, Ok(&["NULL"])),
        ("a.json --skip-field=a.b.x", deep, Err("'a.b.c.d.city'")),
        ("a.json", r#"{"id": 1, "note": {"text": "\"city\": 1", "tags": ["city"]}}"#, Ok(&["NULL"])),
        ("a.json", r#"[{"id": 1, "boss": {"city": "x"}, "boss.city": "x"}, {"id": 2, "city": "y"}]"#, Ok(&["NULL", "y"])),
        ("a.json", &apart, Ok(&["NULL", "y"])),
    ])
}

#[rustfmt::skip]
pub fn empty_rows_are_kept_or_reported(database: &Database) -> Result<()> {
    check(database, "a STRING, b STRING", "a, b", &[
        ("a.csv --null-text=", "a\n\n", Ok(&["NULL | NULL"])),
        ("a.csv --null-text=", "a,b\n,\n\n", Ok(&["NULL | NULL"])),
        ("a.tsv --escapes=backslash", "a\tb\n\t\n", Ok(&["(empty) | (empty)"])),
        ("a.csv", "a,b\n\"\",\"\"\n", Ok(&["(empty) | (empty)"])),
        ("a.csv", "a\n\"\"\n", Ok(&["(empty) | NULL"])),
        ("a.csv --null-text=", "a\r\r\nx\r\r\n", Ok(&["x | NULL"])),
    ])?;
    let directory = tempfile::tempdir()?;
    let path = directory.path().join("a.csv");
    fs::write(&path, "a,b\n,\nx,y\n\n")?;
    let exit = load_into(database, "t", &path, &[])?;
    ensure!(exit.stderr.contains("Skipped 2 blank lines"), "{exit:?}");
    database.connect()?.expect_rows("SELECT a, b FROM t", &["x | y"])
}

#[rustfmt::skip]
pub fn a_zone_is_honoured(database: &Database) -> Result<()> {
    check(database, "seen DATETIME", "seen", &[
        ("a.csv --time-zone=Asia/Tokyo", "id,seen\n1,2026-03-04 06:06:07+01\n2,2026-03-04 05:06:07\n",
            Ok(&["2026-03-04 14:06:07", "2026-03-04 05:06:07"])),
        ("a.jsonl --time-zone -05:00", r#"{"seen": "2026-03-04T05:06:07.000Z"}"#, Ok(&["2026-03-04 00:06:07"])),
        ("a.jsonl --time-zone=Mars", "{}", Err("time zone")),
    ])?;
    let last = database.cluster.ports(database.cluster.node_count() - 1).http;
    let load = database.load("t").at(last).header("timezone", "+09:00");
    let load = load.header("columns", "id, seen = FROM_UNIXTIME(id)");
    load.send("60\n")?.expect("Success", &[])?;
    database.connect()?.expect_rows("SELECT seen FROM t", &["1970-01-01 09:01:00"])
}

pub fn a_header_does_not_drop_a_columns_namesake(database: &Database) -> Result<()> {
    let mut client = database.connect()?;
    client.execute("CREATE TABLE t (id INT, unit_price INT, unit_prices INT)")?;
    let load = |columns| database.load("t").header("columns", columns);
    let dropped = load("id, unitPrice").send("1,7")?;
    dropped.expect("Fail", &["'unitPrice' would be dropped"])?;
    let swapped = database.load("t").header("format", "csv_with_names");
    (swapped.send("Unit Price,x,y\n7,1,0")?).expect("Fail", &["'Unit Price' as field 1"])?;

    load("id, unitPrice, unit_price = unitPrice")
        .send("1,7")?
        .expect("Success", &[])?;
    // The key `unit_prices` names another column, which the load leaves out on purpose.
    let json = load("id, unit_price").header("format", "json");
    json.send(r#"{"id": 2, "unit_prices": 8}"#)?
        .expect("Success", &[])?;
    client.expect_rows(
        "SELECT * FROM t ORDER BY id",
        &["1 | 7 | NULL", "2 | NULL | NULL"],
    )?;

    client.execute("CREATE TABLE u (price_usd INT, price_eur INT, qty INT)")?;
    for (header, status, causes) in [
        ("a,Qty (pcs),b", "Fail", &["'Qty (pcs)' as field 2"][..]),
        ("Price (EUR),Price (USD),qty", "Fail", &["as field 1"]),
        ("Price (USD),Price (EUR),Qty (pcs)", "Success", &[]),
        ("Qty (boxes),b,qty", "Success", &[]),
    ] {
        let load = database.load("u").header("format", "csv_with_names");
        load.send(format!("{header}\n1,2,3").as_str())?
            .expect(status, causes)?;
    }
    Ok(())
}
