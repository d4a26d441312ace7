//! Changes a database's name in stored SQL, for when the database is restored under a new name.
//!
//! It works on tokens, so that the rest of the text stays as its author wrote it. In `a.b`, `a` is
//! a database where a table is expected, and a table or an alias anywhere else.

use std::mem;

use crate::lexer::{Lexer, Token, TokenKind};

const BEFORE_A_TABLE: &[&str] = &["JOIN", "STRAIGHT_JOIN", "INTO", "TABLE", "OVERWRITE"];
/// These come before a table only as the first word of a statement or of a job's trigger.
const VERBS_BEFORE_A_TABLE: &[&str] = &["INSERT", "UPDATE", "DELETE", "MERGE", "STREAM"];
const AFTER_TABLES: &[&str] = &[
    "SELECT", "WHERE", "GROUP", "HAVING", "WINDOW", "ORDER", "LIMIT", "SET",
];

/// What is known of the text within one pair of parentheses, or outside all parentheses.
#[derive(Default)]
struct NestingLevel {
    /// Whether FROM introduces tables here. It does not in `EXTRACT(DAY FROM t.time)`.
    is_statement: bool,
    /// A comma here is followed by a table.
    lists_tables: bool,
    /// The parentheses hold the parameters of `binlog()` or `changelog()`.
    is_binlog: bool,
}

/// Replaces each reference to database `from` in `sql`, which is a view's query, or a job's body or
/// trigger.
pub fn rename_database(sql: &str, from: &str, to: &str) -> String {
    let tokens: Vec<_> = Lexer::new(sql).tokens().collect();
    let (mut renamed, mut copied) = (String::new(), 0);
    for token in database_names(&tokens) {
        if token.value() == from {
            renamed += &sql[copied..token.offset];
            renamed += &match token.kind {
                TokenKind::Text => format!("'{}'", to.replace('\\', "\\\\").replace('\'', "''")),
                _ => format!("`{}`", to.replace('`', "``")),
            };
            copied = token.offset + token.text.len();
        }
    }
    renamed + &sql[copied..]
}

fn database_names<'a>(tokens: &[Token<'a>]) -> Vec<Token<'a>> {
    let (mut level, mut outer_levels) = (NestingLevel::default(), Vec::new());
    let (mut found, mut index, mut is_table_next) = (Vec::new(), 0, false);
    while let Some(token) = tokens.get(index) {
        let (before, rest) = tokens.split_at(index);
        let follows = |words| before.last().is_some_and(|last| last.is_any(words));
        let is_table = mem::take(&mut is_table_next);
        let parts = path_parts(rest);
        index += 2 * parts - 1;
        if parts > 1 {
            // A path ends with a table, or with a table and a column.
            let database = parts.checked_sub(if is_table { 2 } else { 3 });
            found.extend(database.map(|part| rest[2 * part]));
        } else if token.is("(") {
            let inner = NestingLevel {
                is_statement: false,
                lists_tables: is_table,
                is_binlog: follows(&["binlog", "changelog"]),
            };
            outer_levels.push(mem::replace(&mut level, inner));
            is_table_next = is_table;
        } else if token.is(")") {
            level = outer_levels.pop().unwrap_or_default();
        } else if token.is(",") {
            is_table_next = level.lists_tables;
        } else if token.is(";") {
            level = NestingLevel::default();
        } else if level.is_binlog {
            if let [key, _, value, ..] = rest
                && key.value().eq_ignore_ascii_case("db")
                && follows(&["(", ","])
            {
                found.push(*value);
            }
        } else if token.is_any(AFTER_TABLES) {
            level.is_statement |= token.is("SELECT");
            level.lists_tables = false;
        } else if token.is_any(BEFORE_A_TABLE) {
            is_table_next = true;
        } else if token.is_any(&["FROM", "USING"]) {
            is_table_next = level.is_statement && !follows(&["DISTINCT"]);
            level.lists_tables |= is_table_next;
        } else if token.is_any(VERBS_BEFORE_A_TABLE)
            && !level.is_statement
            && outer_levels.is_empty()
        {
            (level.is_statement, level.lists_tables, is_table_next) = (true, true, true);
        }
    }
    found
}

/// Counts the parts of the dotted name at the start of `tokens`. Any other token counts as one
/// part.
fn path_parts(tokens: &[Token<'_>]) -> usize {
    let is_name = matches!(tokens[0].kind, TokenKind::Word | TokenKind::QuotedName);
    let steps = tokens[1..].chunks_exact(2);
    1 + steps.take_while(|step| is_name && step[0].is(".")).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `?` marks each name of the database.
    #[test]
    fn only_the_databases_name_changes() {
        for sql in [
            "SELECT ?.t.k, ?.t.*, shop.k, 'shop.t' FROM ?.t, other.shop, ? . u AS shop -- shop.t",
            "SELECT 1 FROM (?.t JOIN internal.?.u ON (shop.k = 1), ?.v) JOIN ?.w USING (k), ?.x",
            "SELECT EXTRACT(DAY FROM shop.at), shop.a IS DISTINCT FROM shop.b FROM ?.shop",
            "WITH c AS (SELECT k, shop.v FROM ?.s@next()) SELECT * FROM c ORDER BY k, shop.k",
            "SELECT k FROM t WHERE k IN (shop.a, (SELECT shop.k FROM ?.shop)) GROUP BY k, shop.v",
            "INSERT INTO ?.t SELECT INSERT(shop.v, 1, 1, 'x') FROM ?.s; INSERT ?.u VALUES (1)",
            "UPDATE ?.t SET a = 1, b = shop.b FROM ?.shop; DELETE FROM ?.t USING ?.u, ?.v",
            "MERGE INTO ?.t USING ?.s shop ON shop.k = k WHEN MATCHED THEN UPDATE SET a = 1, b = shop.b",
            "INSERT OVERWRITE TABLE ?.t SELECT * FROM shopping.t",
            "STREAM s, ?.r",
        ] {
            for spelling in ["shop", "`shop`"] {
                let renamed = rename_database(&sql.replace('?', spelling), "shop", "a`b");
                assert_eq!(renamed, sql.replace('?', "`a``b`"));
            }
        }
        let binlog = r#"SELECT * FROM binlog("table" = "shop", "DB" = "shop")"#;
        assert_eq!(
            rename_database(binlog, "shop", r"it's\"),
            r#"SELECT * FROM binlog("table" = "shop", "DB" = 'it''s\\')"#
        );
    }
}
