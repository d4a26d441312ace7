//! Tests of `freshet load`, on files as people really save them.

use std::fs;
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use flate2::write::GzEncoder;
use freshet_integration_tests::{ChildProcess, Client, Database, ProcessOutput};
use parquet::arrow::ArrowWriter;

const CLEAN: &str =
    "id,note,unit_price,day\n1,\"two\nlines, \"\"quoted\"\"\",1234.5,2026-03-04\n2,é,,2026-12-31\n";
const ALL_ROWS: &str = "SELECT * FROM sales ORDER BY id";

fn sales(database: &Database) -> Result<Client> {
    let mut client = database.connect()?;
    client.execute(
        "CREATE TABLE sales (id INT NOT NULL, note VARCHAR(40), unit_price DECIMAL(8, 2), day DATE)
         DUPLICATE KEY(id)",
    )?;
    Ok(client)
}

fn load(database: &Database, name: &str, contents: &[u8]) -> Result<ProcessOutput> {
    let directory = tempfile::tempdir()?;
    let path = directory.path().join(name);
    fs::write(&path, contents)?;
    load_path(database, &path, &[])
}

fn load_path(database: &Database, path: &Path, flags: &[&str]) -> Result<ProcessOutput> {
    load_into(database, "sales", path, flags)
}

pub fn load_into(
    database: &Database,
    table: &str,
    path: &Path,
    flags: &[&str],
) -> Result<ProcessOutput> {
    let mut command = database.cluster.command();
    command
        .arg("load")
        .arg(format!("{}.{table}", database.name))
        .arg(path)
        .args(flags);
    command.arg(format!("--http-port={}", database.cluster.ports(0).http));
    ChildProcess::spawn(&mut command)?.wait_for_exit()
}

fn parquet() -> Result<Vec<u8>> {
    let texts = |values: [Option<&str>; 2]| Arc::new(StringArray::from_iter(values)) as ArrayRef;
    let batch = RecordBatch::try_from_iter([
        ("DAY", texts([Some("2026-03-04"), Some("2026-12-31")])),
        ("id", Arc::new(Int64Array::from(vec![1, 2]))),
        ("note", texts([Some("two\nlines, \"quoted\""), Some("é")])),
        ("unit_price", texts([Some("1234.5"), None])),
    ])?;
    let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), None)?;
    writer.write(&batch)?;
    Ok(writer.into_inner()?)
}

pub fn saved_forms_give_the_same_rows(database: &Database) -> Result<()> {
    let mut client = sales(database)?;
    let exit = load(database, "clean.csv", CLEAN.as_bytes())?;
    ensure!(exit.stdout.starts_with("Loaded 2 rows into"), "{exit:?}");
    let expected = client.query(ALL_ROWS)?;
    ensure!(
        expected[0][1..] == ["two\nlines, \"quoted\"", "1234.50", "2026-03-04"],
        "{expected:?}"
    );

    let mut gzip = GzEncoder::new(Vec::new(), Default::default());
    gzip.write_all(CLEAN.as_bytes())?;
    let excel = "\u{feff}Sales by \"day\";;;\r\nday;;;\r\n\r\nDay;Unit Price; ID ;\"NOTE\"\r\n\
        2026/3/4;1.234,50;1;\"two\nlines, \"\"quoted\"\"\"\r\n;;;\r\n\r\n2026-12-31;;2;é\r\n;;;\r\n";
    let indexed = "|id|note|unit_price|day\r0|1|\"two\nlines, \"\"quoted\"\"\"|1,234.5|20260304\r1|2|é||2026-12-31";
    let json = r#" [{"id": 1, "note": "two\nlines, \"quoted\"", "unit_price": 1234.5, "day": "2026-03-04"},
        {"id": 2, "note": "é", "day": "2026-12-31"}]"#;
    let files: [(_, &[u8], _); 5] = [
        (
            "Excel.CSV",
            excel.as_bytes(),
            "Skipped line 2, above the header: \"day;;;\"",
        ),
        ("indexed.txt", indexed.as_bytes(), "Skipped column 1"),
        ("sales.2026.csv.gz", &gzip.finish()?, ""),
        ("sales.json", json.as_bytes(), ""),
        ("sales.parquet", &parquet()?, ""),
    ];
    for (name, contents, note) in files {
        client.execute("TRUNCATE TABLE sales")?;
        let exit = load(database, name, contents)?;
        ensure!(
            exit.status.success() && exit.stderr.contains(note),
            "{name}: {exit:?}"
        );
        let rows = client.query(ALL_ROWS)?;
        ensure!(rows == expected, "{name} gave {rows:?}");
    }
    Ok(())
}

pub fn a_doubtful_file_loads_nothing(database: &Database) -> Result<()> {
    let mut client = sales(database)?;
    let with = |row: &[u8]| [b"Title\n", CLEAN.as_bytes(), row].concat();
    for (name, contents, cause) in [
        (
            "a.csv",
            with(b"3,x,1,03/04/2026"),
            "line 6, column 4: The value '03/04/2026'",
        ),
        (
            "a.csv",
            with(b"3,x,\"1,234\","),
            "line 6, column 3: The value '1,234'",
        ),
        (
            "a.csv",
            with(b"3,x,1234567,"),
            "line 6, column 3: Out of range",
        ),
        (
            "a.csv",
            with(b"3,caf\xe9,1,"),
            "line 6, column 2: The value for column 'note' is not UTF-8",
        ),
        (
            "a.csv",
            with(b"3,\"x,1,"),
            "line 6: A quoted field is never closed",
        ),
        (
            "a.csv",
            b"\xff\xfei\0d\0".into(),
            "line 1: The file is UTF-16",
        ),
        (
            "a.csv",
            b"id,nose\n1,x\n".into(),
            "line 1: The header names \"nose\"",
        ),
        ("a.csv", b"1,x,1,\n".into(), "no header"),
        ("a.xlsx", Vec::new(), "does not tell the format"),
    ] {
        let exit = load(database, name, &contents)?;
        ensure!(
            exit.status.code() == Some(1) && exit.stderr.contains(cause),
            "{cause}: {exit:?}"
        );
    }
    client.expect_rows(ALL_ROWS, &[])
}

pub fn each_row_is_loaded_once(database: &Database) -> Result<()> {
    let mut client = sales(database)?;
    let directory = tempfile::tempdir()?;
    let (spaced, device) = (
        directory.path().join("a.csv"),
        directory.path().join("b.json"),
    );
    fs::write(&spaced, "id, note\n1, \"a, b\"\n")?;
    for said in ["Loaded 1 row", "Already loaded with label march"] {
        let exit = load_path(database, &spaced, &["--label=march"])?;
        ensure!(
            exit.status.success() && exit.stdout.starts_with(said),
            "{exit:?}"
        );
    }
    symlink("/dev/null", &device)?;
    let exit = load_path(database, &device, &[])?;
    ensure!(exit.stderr.contains("not a regular file"), "{exit:?}");
    // The quoted line names more columns than the header does.
    load(
        database,
        "c.csv",
        b"id,note\n2,\"x\nid,note,day\ny\"\n3,z\n",
    )?;
    client.expect_rows(
        "SELECT id, LENGTH(note) FROM sales ORDER BY id",
        &["1 | 4", "2 | 15", "3 | 1"],
    )
}
