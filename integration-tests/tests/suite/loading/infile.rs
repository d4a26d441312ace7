//! Tests of `LOAD DATA LOCAL INFILE`.

use anyhow::{Result, ensure};
use freshet_integration_tests::Database;

use super::{ALL_ROWS, books};

const LOAD: &str = "LOAD DATA LOCAL INFILE 'books.csv' INTO TABLE books";

pub fn a_clients_file_loads_like_an_insert(database: &Database) -> Result<()> {
    let mut client = books(database)?;
    client.offer_file("1\ta\\tb\t\\N\n");
    ensure!(client.execute(LOAD)? == 1);
    client.execute("SET @tax = 2")?;
    client.offer_file("junk,cents,title,id\r\nx,750,\"Kim, too\",2\r\ny,NULL,\"\",3\r\n");
    let mapped = format!(
        r#"{LOAD} CHARACTER SET utf8mb4 FIELDS TERMINATED BY ',' OPTIONALLY ENCLOSED BY '"'
           LINES TERMINATED BY '\r\n' IGNORE 1 LINES (@junk, @cents, title, id)
           SET price = @cents / 100 + @tax"#
    );
    ensure!(client.execute(&mapped)? == 2);
    let rows = [
        "1 | a\tb | NULL",
        "2 | Kim, too | 9.50",
        "3 | (empty) | NULL",
    ];
    client.expect_rows(ALL_ROWS, &rows)?;

    client.execute("BEGIN")?;
    client.offer_file("4\tAda\t1\n");
    client.execute(LOAD)?;
    client.expect_rows("SELECT COUNT(*) FROM books", &["4"])?;
    client.execute("ROLLBACK")?;
    client.offer_file(&("5\tAda\tcheap\n".to_owned() + &"6\tAda\t1\n".repeat(300_000)));
    client.expect_error(LOAD, "line 1, column 3: Incorrect value 'cheap'")?;
    client.expect_error(&format!("{LOAD} (id, nothing)"), "Unknown column 'nothing'")?;
    client.expect_error(&LOAD.replace("LOCAL ", ""), "without LOCAL")?;
    client.expect_rows(ALL_ROWS, &rows)
}
