//! Reads `MAX_EXECUTION_TIME`, the one optimizer hint that has an effect.

use std::time::Duration;

/// Returns the limit in `SELECT /*+ MAX_EXECUTION_TIME(milliseconds) */`. As in MySQL, the hint
/// counts only right after the statement's first word.
pub fn max_execution_time(sql: &str) -> Option<Duration> {
    let after_verb = sql
        .trim_start()
        .trim_start_matches(|it: char| it.is_ascii_alphabetic());
    let (hints, _) = after_verb
        .trim_start()
        .strip_prefix("/*+")?
        .split_once("*/")?;
    let hints = hints.to_ascii_uppercase();
    let (_, rest) = hints.split_once("MAX_EXECUTION_TIME")?;
    let (number, _) = rest.trim_start().strip_prefix('(')?.split_once(')')?;
    number.trim().parse().ok().map(Duration::from_millis)
}
