use freshet_types::value::ParameterValue::{self, Null, Number, Text};

use crate::{Parameters, StatementTemplate};

fn template(sql: &str, bound: &[ParameterValue]) -> Option<(String, Vec<ParameterValue>)> {
    let template = StatementTemplate::of(sql, &Parameters::bound(sql, bound).unwrap())?;
    Some((template.sql, template.values))
}

#[test]
fn only_plain_operands_are_taken_out() {
    let sql =
        "UPDATE t SET a = a + 1.5, b = 'it''s' WHERE k = ? AND c IN (1, d - 2) AND e = -3 LIMIT 4";
    let expected =
        "UPDATE t SET a = a + ?, b = ? WHERE k = ? AND c IN (1, d - 2) AND e = -3 LIMIT 4";
    let values = vec![
        Number("1.5".into()),
        Text("it's".into()),
        Number("7".into()),
    ];
    assert_eq!(template(sql, &values[2..]), Some((expected.into(), values)));
}

#[test]
fn other_statements_have_no_template() {
    for sql in [
        "SELECT a + 1, b FROM t",
        "SELECT a FROM t WHERE k BETWEEN -1 AND 1",
        "SELECT a FROM t WHERE d < NOW() + INTERVAL -1 DAY",
        "SELECT a FROM t WHERE s = _utf8'a'",
        "CREATE VIEW v AS SELECT a FROM t WHERE k = 1",
    ] {
        assert_eq!(template(sql, &[]), None, "{sql}");
    }
    assert_eq!(template("SELECT a FROM t WHERE k = ?", &[Null]), None);
    assert_eq!(
        template("SELECT ? FROM t WHERE k = 1", &[Text("a".into())]),
        None
    );
}
