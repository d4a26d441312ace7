//! Tests of a load's column mappings, filters, deletes, partial updates and rejected rows.

use anyhow::{Context, Result, ensure};
use freshet_integration_tests::{Database, HttpLoad, HttpReply};
use itertools::Itertools;
use serde_json::json;

use super::{ALL_ROWS, books};
use crate::FULL_BINLOG;

/// Checks the reply's numbers of loaded, filtered and unselected rows, in that order.
fn expect_counts(reply: &HttpReply, counts: [u64; 3]) -> Result<()> {
    reply.expect("Success", &[])?;
    let fields = ["Loaded", "Filtered", "Unselected", "Total"];
    let found = fields.map(|field| reply.json[format!("Number{field}Rows")].clone());
    let [loaded, filtered, unselected] = counts;
    let expected = json!([loaded, filtered, unselected, loaded + filtered + unselected]);
    ensure!(
        json!(found) == expected,
        "expected {expected}, got {}",
        reply.json
    );
    Ok(())
}

pub fn columns_are_derived_and_rows_selected(database: &Database) -> Result<()> {
    let mut client = books(database)?;
    let columns = "cents, order, `id`, title, loud = upper(title), \
        title = coalesce(concat(loud, '!'), json_unquote(json_extract(`order`, '$.t'))), price = cents / 100";
    let load = database.load("books").header("columns", columns);
    let reply = (load.header(
        "where",
        "price >= 2 AND id IS NOT NULL AND year(now()) > 2000",
    ))
    .send("750,,1,Emma\n100,,2,Kim\n200,{\"t\":\"Ada\"},3,\\N\n900,,,Nobody\n")?;
    expect_counts(&reply, [2, 0, 2])?;
    client.expect_rows(ALL_ROWS, &["1 | EMMA! | 7.50", "3 | Ada | 2.00"])?;

    let deep = format!("{}1{}", "abs(".repeat(150), ")".repeat(150));
    for (header, value, cause) in [
        ("columns", "id, price = nothing", "Unknown column 'nothing'"),
        ("columns", "id, ID", "specified twice"),
        ("columns", "a, b", "names no column"),
        ("columns", "id,", "In `columns`"),
        ("where", "id IN (SELECT id FROM books)", "subquery"),
        ("where", "sum(id) > 1", ""),
        ("where", "1; DROP TABLE books", "In `where`"),
        ("where", &deep, "too complex"),
        ("where", &"(".repeat(20_000), "In `where`"),
        ("function_column.sequence_col", "id", "no sequence column"),
    ] {
        let reply = database.load("books").header(header, value).send("")?;
        reply.expect("Fail", &[cause])?;
    }
    Ok(())
}

pub fn a_header_in_another_order_is_refused(database: &Database) -> Result<()> {
    let mut client = books(database)?;
    let load = || database.load("books").header("format", "csv_with_names");
    let swapped = "Price,title,id\n7,Emma,1\n";
    let cause = "line 1: The header has 'Price' as field 1, but it is column 3";
    load().send(swapped)?.expect("Fail", &[cause])?;
    let listed = load().header("columns", "price, title, id");
    expect_counts(&listed.send(swapped)?, [1, 0, 0])?;
    expect_counts(&load().send("id,name,price\n2,Kim,3\n")?, [1, 0, 0])?;
    client.expect_rows(ALL_ROWS, &["1 | Emma | 7.00", "2 | Kim | 3.00"])
}

pub fn a_lossy_conversion_makes_a_bad_row(database: &Database) -> Result<()> {
    let mut client = books(database)?;
    let rows = "1,n,750\n2,n,7 cents\n3,word,free\n4,n,0\n";
    let price = "price = cents / 100";
    let cases = [
        (price, "", [2, 2, 0], "1,4"),
        (price, "kind = 'n'", [2, 1, 1], "1,4"),
        (price, "price > 0", [1, 2, 1], "1"),
        (price, "price > 0 AND kind = 'n'", [1, 1, 2], "1"),
        ("price = 1", "cents = 0", [1, 2, 1], "4"),
        ("price = 1", "cents = 0 AND id > 3", [1, 0, 3], "4"),
        ("price = 1500 / cents", "", [1, 3, 0], "1"),
        (
            "price = IF(id = 1, 1500 / cents, 0)",
            "",
            [4, 0, 0],
            "1,2,3,4",
        ),
        ("price = TRY_CAST(cents AS INT)", "", [4, 0, 0], "1,2,3,4"),
        ("n = cents + 0, price = n * 2", "", [2, 2, 0], "1,4"),
        (
            "title = YEAR(IF(id = 1, '2026-01-02', cents))",
            "",
            [1, 3, 0],
            "1",
        ),
    ];
    // The last node is a backend, unless it is the only one.
    let nodes = [0, database.cluster.node_count() - 1];
    for ((derived, filter, counts, ids), node) in cases.into_iter().cartesian_product(nodes) {
        let reply = HttpLoad::new(database.cluster.ports(node).http, &database.name, "books")
            .header("column_separator", ",")
            .header("columns", &format!("id, kind, cents, {derived}"))
            .header("where", filter)
            .header("max_filter_ratio", "1")
            .send(rows)?;
        expect_counts(&reply, counts).with_context(|| format!("{derived} where {filter}"))?;
        client.expect_rows("SELECT GROUP_CONCAT(id ORDER BY id) FROM books", &[ids])?;
        client.execute("DELETE FROM books")?;
    }

    let cause = "line 2: Truncated incorrect DOUBLE value: '7 cents', for column 'price'";
    let load = database.load("books");
    let reply = load.header("columns", "id, kind, cents, price = cents / 100");
    reply.send(rows)?.expect("Fail", &[cause])?;
    client.offer_file(rows);
    let statement = "LOAD DATA LOCAL INFILE 'books.csv' INTO TABLE books FIELDS TERMINATED BY ','
                     (id, @kind, @cents) SET price = @cents / 100";
    client.expect_error(statement, cause)?;
    client.expect_rows(ALL_ROWS, &[])
}

pub fn filtered_rows_are_listed(database: &Database) -> Result<()> {
    let mut client = database.connect()?;
    client.execute(
        "CREATE TABLE t (day DATE NOT NULL, n BIGINT, twice BIGINT) DUPLICATE KEY(day)
         PARTITION BY RANGE(day) (PARTITION jan VALUES LESS THAN ('2026-02-01'))",
    )?;
    let load = || {
        database
            .load("t")
            .header("columns", "day, n, twice = n * 2")
    };
    let body = "2026-01-01,1\n2026-02-01,2\n,3\n2026-01-04,9223372036854775807\n2026-01-05\n2026-01-06,6\n";
    let reply = load().header("max_filter_ratio", "0.6").send(body)?;
    reply.expect("Fail", &["too many filtered rows: line 2", "no partition"])?;
    let reply = load().header("max_filter_ratio", "0.7").send(body)?;
    expect_counts(&reply, [2, 4, 0])?;
    client.expect_rows("SELECT twice FROM t ORDER BY 1", &["2", "12"])?;

    let url = reply.json["ErrorURL"].as_str().context("no ErrorURL")?;
    let page = load().get(url)?.text;
    let causes = [
        "no partition",
        "cannot be null",
        "'twice'",
        "1 field instead of 2",
    ];
    let is_told = |((line, cause), text): ((i32, &str), &str)| {
        text.starts_with(&format!("line {line}")) && text.contains(cause)
    };
    let told = (2..).zip(causes).zip(page.lines());
    ensure!(told.filter(|it| is_told(*it)).count() == 4, "{page}");
    ensure!(load().login("stranger", "").get(url)?.http_status == 401);
    Ok(())
}

pub fn keys_are_deleted(database: &Database) -> Result<()> {
    let mut client = books(database)?;
    let rows: String = (1..=6).map(|id| format!("{id},old,1\n")).collect();
    database.load("books").send(&rows)?.expect("Success", &[])?;
    let load = |name, value| database.load("books").header(name, value);
    let all = load("merge_type", "DELETE").header("columns", "id");
    all.send("1\n99\n")?.expect("Success", &[])?;
    let merge = load("merge_type", "merge").header("delete", "op = 'd'");
    let merge = merge.header("columns", "op, id, title, price");
    merge
        .send("d,2,anything at all goes here,x\nu,3,new,3\n")?
        .expect("Success", &[])?;
    let signed = || load("hidden_columns", "__DORIS_DELETE_SIGN__");
    signed()
        .send("4,,,1\n5,new,5,0\n")?
        .expect("Success", &[])?;
    let json = signed().header("format", "json");
    let body = "{\"id\": 6, \"__DORIS_DELETE_SIGN__\": \"1\"}\n{\"id\": 7}";
    json.send(body)?.expect("Success", &[])?;
    client.expect_rows(
        ALL_ROWS,
        &["3 | new | 3.00", "5 | new | 5.00", "7 | NULL | NULL"],
    )?;

    client.execute("CREATE TABLE log (id INT) DUPLICATE KEY(id)")?;
    let reply = database
        .load("log")
        .header("merge_type", "DELETE")
        .send("1\n")?;
    reply.expect("Fail", &["Unique Key"])
}

pub fn sequence_values_pick_the_winner(database: &Database) -> Result<()> {
    let mut client = database.connect()?;
    client.execute(
        r#"CREATE TABLE t (k INT, v INT) UNIQUE KEY(k) PROPERTIES ("function_column.sequence_type" = "int")"#,
    )?;
    let reply = database.load("t").send("1,1\n")?;
    reply.expect("Fail", &["need to specify the sequence column"])?;
    let load = database.load("t").header("columns", "k, v, at");
    let load = load.header("function_column.sequence_col", "at");
    load.send("1,10,5\n1,11,4\n2,20,5\n3,30,5\n")?
        .expect("Success", &[])?;
    let hidden = "__DORIS_DELETE_SIGN__,__DORIS_SEQUENCE_COL__";
    let load = database.load("t").header("hidden_columns", hidden);
    load.send("1,,1,4\n2,,1,6\n3,31,0,5\n")?
        .expect("Success", &[])?;
    client.expect_rows("SELECT * FROM t ORDER BY k", &["1 | 10", "3 | 31"])
}

pub fn some_columns_are_updated(database: &Database) -> Result<()> {
    let mut client = database.connect()?;
    client.execute(&format!(
        "CREATE TABLE t (k INT, must INT NOT NULL, v INT DEFAULT '7') UNIQUE KEY(k) {FULL_BINLOG}"
    ))?;
    client.execute("INSERT INTO t VALUES (1, 1, 1), (2, 2, 2)")?;
    let load =
        |columns| (database.load("t").header("partial_columns", "true")).header("columns", columns);
    load("k, must")
        .send("1,10\n3,30\n")?
        .expect("Success", &[])?;
    load("k, v").send("2,\\N\n")?.expect("Success", &[])?;
    load("k, v")
        .send("1,0\n4,0\n")?
        .expect("Fail", &["cannot add a new key", "must"])?;
    let known_keys = || load("k, must").header("partial_update_new_key_behavior", "ERROR");
    known_keys()
        .send("1,0\n4,0\n")?
        .expect("Fail", &["partial_update_new_key_behavior"])?;
    known_keys().send("3,30\n")?.expect("Success", &[])?;
    load("v")
        .send("0\n")?
        .expect("Fail", &["should include all key columns"])?;
    client.expect_rows(
        "SELECT * FROM t ORDER BY k",
        &["1 | 10 | 1", "2 | 2 | NULL", "3 | 30 | 7"],
    )?;

    // The key is live when the load is prepared, and gone by its commit.
    let prepared = load("k, v")
        .header("label", "late")
        .header("two_phase_commit", "true");
    prepared.send("3,0\n")?.expect("Success", &[])?;
    client.execute("DELETE FROM t WHERE k = 3")?;
    prepared
        .decide("commit")?
        .expect("Fail", &["cannot add a new key"])
}
