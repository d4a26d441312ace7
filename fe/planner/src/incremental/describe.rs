//! Describes a maintenance plan, for EXPLAIN REFRESH and to tell one plan from another.

use datafusion::common::{Column, JoinType};
use itertools::Itertools;
use xxhash_rust::xxh3::xxh3_64;

use super::operator::{InnerJoin, OperatorKind, ViewOperator};
use super::stateful::{StatefulKind, StatefulOperator};
use super::{MaintenancePlan, ViewTable};

impl MaintenancePlan {
    /// One step for each table that a refresh writes, with the operators that feed it below it.
    pub fn describe(&self, name_of: &dyn Fn(ViewTable) -> String) -> String {
        self.outline(name_of, false)
    }

    fn outline(&self, name_of: &dyn Fn(ViewTable) -> String, shows_renames: bool) -> String {
        let mut lines = Vec::new();
        for operator in &self.operators {
            lines.push(format!(
                "Write {}: {}",
                name_of(operator.table),
                summary(operator)
            ));
            let steps = match &operator.kind {
                StatefulKind::Groups(groups) => &groups.steps[..],
                _ => &[],
            };
            for (step, depth) in steps.iter().rev().zip(1..) {
                lines.push(indented(depth, step));
            }
            add_operator(
                &operator.input,
                1 + steps.len(),
                name_of,
                shows_renames,
                &mut lines,
            );
        }
        lines.into_iter().map(|line| line + "\n").collect()
    }

    /// Two plans with the same fingerprint can use each other's state tables.
    pub fn fingerprint(&self) -> u64 {
        *self.fingerprint.get_or_init(|| {
            let shapes = self.state_tables().collect_vec();
            let text = self.outline(&|table| format!("{table:?}"), true);
            xxh3_64(format!("{text}{shapes:?}").as_bytes())
        })
    }
}

fn summary(operator: &StatefulOperator) -> String {
    let groups = |keys: &[Column]| match keys {
        [] => "all rows".to_owned(),
        _ => format!("each changed group of ({})", keys.iter().join(", ")),
    };
    match &operator.kind {
        StatefulKind::Copy => "the changed rows".to_owned(),
        StatefulKind::Totals(totals) => {
            let measures = totals.measures.iter().map(|it| &it.column).join(", ");
            let again = match totals.search {
                Some(_) => "; reads them again when an extreme goes",
                None => "",
            };
            format!("adjusts {measures} for {}{again}", groups(&totals.keys))
        }
        StatefulKind::Groups(it) => format!("reads {} again", groups(&it.keys)),
        StatefulKind::Top(top) => format!(
            "keeps the first {} rows by ({}), and reads all rows again when under {} are left",
            top.capacity(),
            top.order.iter().join(", "),
            top.rows
        ),
    }
}

fn add_operator(
    operator: &ViewOperator,
    depth: usize,
    name_of: &dyn Fn(ViewTable) -> String,
    shows_renames: bool,
    lines: &mut Vec<String>,
) {
    let join = |kind, join: &InnerJoin| {
        let name = match kind {
            JoinType::Left => "Left join",
            JoinType::Full => "Full join",
            JoinType::LeftAnti => "Anti join",
            _ => "Join",
        };
        let reach = match join.searches[0].wanted.is_empty() {
            true => "with no equality, so a change reads all of the other side",
            false => "by lookups",
        };
        format!("{name} {reach}: {}", join.conditions.iter().join(" AND "))
    };
    let text = match &operator.kind {
        OperatorKind::Scan { table, .. } => {
            format!(
                "Read {}: {}",
                name_of(*table),
                operator.columns().iter().join(", ")
            )
        }
        OperatorKind::Constant(_) => "Constant rows".to_owned(),
        OperatorKind::Map(step, input) if step.only_renames() && !shows_renames => {
            return add_operator(input, depth, name_of, shows_renames, lines);
        }
        OperatorKind::Map(step, _) => step.to_string(),
        OperatorKind::Union(_) => "Union".to_owned(),
        OperatorKind::Join(inner) => join(JoinType::Inner, inner),
        OperatorKind::OuterJoin(outer) => join(outer.kind, &outer.join),
    };
    lines.push(indented(depth, text));
    for input in operator.kind.inputs() {
        add_operator(input, depth + 1, name_of, shows_renames, lines);
    }
}

fn indented(depth: usize, text: impl std::fmt::Display) -> String {
    format!("{:1$}{text}", "", 2 * depth)
}
