//! Parses a script into records, each of which is one directive with its SQL and expected rows.

pub struct ScriptRecord<'a> {
    pub line: usize,
    /// The record's first line, split into its first two words and the rest.
    pub directive: Vec<&'a str>,
    pub sql: String,
    pub expected: Vec<&'a str>,
}

pub fn parse(text: &str) -> Vec<ScriptRecord<'_>> {
    let mut lines = (1..)
        .zip(text.lines().map(str::trim_end))
        .filter(|(_, line)| !line.starts_with('#'));
    let mut records = Vec::new();
    while let Some((line, first)) = lines.find(|(_, line)| !line.is_empty()) {
        let has_body = !first.starts_with("connection ") && !first.starts_with("sleep ");
        let mut body = Vec::new();
        if has_body {
            let rest = lines.by_ref().map(|(_, line)| line);
            body.extend(rest.take_while(|line| !line.is_empty()));
        }
        let mut body = body.into_iter();
        let sql: Vec<_> = body.by_ref().take_while(|line| *line != "----").collect();
        records.push(ScriptRecord {
            line,
            directive: directive(first),
            sql: sql.join("\n"),
            expected: body.collect(),
        });
    }
    records
}

fn directive(line: &str) -> Vec<&str> {
    let mut words = Vec::new();
    let mut rest = line.trim_start();
    while words.len() < 2
        && let Some((word, after)) = rest.split_once(char::is_whitespace)
    {
        words.push(word);
        rest = after.trim_start();
    }
    words.push(rest);
    words
}
