//! No input may panic, overflow a thread's stack or take more than linear time.

use freshet_types::ErrorKind;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::{parse, parsed, refused};
use crate::{InsertSource, Statement};

/// The ways to nest: what goes before and after the inner expression at each level.
const NESTINGS: &[(&str, &str)] = &[
    ("(", ")"),
    ("NOT ", ""),
    ("- ", ""),
    ("f(", ")"),
    ("CAST(", " AS INT)"),
    ("SUBSTRING(", ", 1)"),
    ("CASE WHEN 1 THEN ", " END"),
    ("INTERVAL ", " DAY"),
    ("(SELECT ", ")"),
    ("1 IN (SELECT ", ")"),
    ("* FROM (SELECT ", ") t"),
    ("1 OR 1 XOR 1 AND 1 = 1 | 1 & 1 << 1 + 1 * 1 ^ (", ")"),
    ("SUM(1) OVER (ORDER BY ", ")"),
];

fn nested((before, after): (&str, &str), core: &str, levels: usize) -> String {
    format!(
        "SELECT {}{core}{}",
        before.repeat(levels),
        after.repeat(levels)
    )
}

fn chain(link: &str, terms: usize) -> String {
    format!("SELECT 1{}", link.repeat(terms - 1))
}

fn on_server_stack(test: impl FnOnce() + Send + 'static) {
    std::thread::Builder::new()
        .stack_size(16 << 20)
        .spawn(test)
        .unwrap()
        .join()
        .unwrap();
}

fn parse_and_print(sql: &str) {
    let Statement::Query(query) = parsed(sql) else {
        panic!("{sql:.200}")
    };
    assert!(query.to_string().len() > sql.len() / 2);
}

#[test]
fn nesting_stops_at_200() {
    on_server_stack(|| {
        for &nesting in NESTINGS {
            parse_and_print(&nested(nesting, "1", 200));
            refused(&nested(nesting, "1", 201), ErrorKind::LimitExceeded);
            refused(&nested(nesting, "1", 5_000), ErrorKind::LimitExceeded);
            assert!(parse(&nested(nesting, "1 +", 200)).is_err());
        }
    });
}

#[test]
fn ambiguous_nesting_is_not_exponential() {
    on_server_stack(|| {
        parse_and_print(&nested(("* FROM ((SELECT ", ") a JOIN b)"), "1", 100));
        refused(
            &nested(("POSITION(", ", 1)"), "1", 100),
            ErrorKind::LimitExceeded,
        );
        parse_and_print(&nested(("1 IN ((SELECT ", "), 1)"), "1", 100));
    });
}

#[test]
fn chains_stop_past_10000_terms() {
    on_server_stack(|| {
        for link in [
            " + 1",
            " DIV 1",
            " OR t.a = -1",
            " IS NULL",
            " UNION SELECT 1, 2",
        ] {
            parse_and_print(&chain(link, 10_000));
            refused(&chain(link, 11_000), ErrorKind::LimitExceeded);
        }
        // These are the tallest trees that get built at all. One is dropped whole, and one from
        // deep within a parse that fails.
        let tallest = chain("+1", 82_000);
        refused(&tallest, ErrorKind::LimitExceeded);
        refused(
            &nested(("(", ")"), &format!("{tallest}+"), 200),
            ErrorKind::Syntax,
        );
        refused(&chain(" UNION SELECT 1", 82_000), ErrorKind::LimitExceeded);
        refused(&chain("+1", 200_000), ErrorKind::LimitExceeded);
        refused(
            &format!("SELECT a{}", ".a".repeat(10_000)),
            ErrorKind::Syntax,
        );
    });
}

#[test]
fn lists_are_not_chains() {
    parse_and_print(&format!("SELECT 1 IN (1{})", ", -1".repeat(90_000)));
    let sql = format!(
        "INSERT INTO t VALUES (1){}",
        ", (-1, 'a', 1 + 1)".repeat(10_000)
    );
    let Statement::Insert(insert) = parsed(&sql) else {
        panic!()
    };
    assert!(matches!(insert.source, InsertSource::Values(rows) if rows.len() == 10_001));
}

#[test]
fn mutated_statements_never_panic() {
    let seeds = [
        "WITH c AS ( SELECT a . b , CAST ( 1 AS DECIMAL ( 4 , 2 ) ) FROM d . t @incr ( 'a' = \"b\" ) PARTITION ( p ) x ) \
         SELECT CASE WHEN ! a THEN - 1.5e3 END , SUM ( b ) OVER ( ORDER BY c ) FROM ( ( SELECT 1 ) y JOIN c ON a \
         IS NOT DISTINCT FROM b ) , u FOR VERSION AS OF 7 WHERE a IN ( SELECT 1 FROM DUAL ) UNION VALUES ( 1 ) LIMIT 1",
        "CREATE TABLE `é` ( k INT NOT NULL DEFAULT 1 , INDEX i ( k ) ) UNIQUE KEY ( k ) PARTITION BY RANGE ( k ) \
         ( PARTITION p VALUES [ ( 1 ) , ( MAXVALUE ) ) ) PROPERTIES ( 'a' = 'b' )",
        "INSERT INTO t WITH LABEL l ( a ) VALUES ( 'é\\'' , X'61' , 0x1f , INTERVAL 1 DAY ) , ( NULL ) ;",
        "MERGE INTO t USING s ON a MOD 2 WHEN MATCHED THEN UPDATE SET t . a = TRIM ( 'a' FROM b )",
        "DELETE FROM t USING binlog ( 'table' = 't' ) WHERE EXISTS ( SELECT * FROM s TABLET ( 1 ) )",
        "CREATE VIEW v AS /*! SELECT @@a . b */ -- c \n # d",
        "ALTER TABLE t ADD COLUMN ( a CHAR ( 3 ) ) , RENAME u",
        "SET @a = 1 , NAMES utf8 , @@global . b = ON",
    ];
    let pieces: Vec<_> = seeds
        .iter()
        .flat_map(|seed| seed.split(' '))
        .chain(["'", "`", "\\", "/*"])
        .collect();
    let mut random = StdRng::seed_from_u64(7);
    let mut accepted = 0;
    for _ in 0..20_000 {
        let mut words: Vec<_> = seeds.choose(&mut random).unwrap().split(' ').collect();
        for _ in 0..random.random_range(1..4) {
            let position = random.random_range(0..=words.len());
            let removed = position
                ..words
                    .len()
                    .min(position + [0, 1, 1, 3, 99].choose(&mut random).unwrap());
            words.splice(
                removed,
                pieces
                    .choose(&mut random)
                    .copied()
                    .filter(|_| random.random()),
            );
        }
        let sql: String = words
            .iter()
            .flat_map(|word| [*word, if random.random_ratio(1, 40) { "" } else { " " }])
            .collect();
        let outcome = std::panic::catch_unwind(|| parse(&sql)).unwrap_or_else(|_| panic!("{sql}"));
        accepted += usize::from(outcome.is_ok());
    }
    assert!(
        accepted > 500,
        "only {accepted} mutations reached the end of a statement"
    );
}
