//! Makes random queries from the shapes that a view can maintain, nested in one another.
//!
//! Every query has the numbers `a`, `b` and `c` and the text `t`, so any can stand where a table
//! does. Each has only one right answer: sorts break all ties, and DOUBLEs are multiples of a
//! quarter, so that their sums are exact.

use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};

use super::tables::TABLES;

const NUMBERS: [&str; 3] = ["a", "b", "c"];

pub struct QueryMaker<'a> {
    pub random: &'a mut StdRng,
    /// The plain and materialized views that a query may read.
    pub views: &'a [String],
}

impl QueryMaker<'_> {
    pub fn query(&mut self, depth: usize) -> String {
        let Some(depth) = depth.checked_sub(1) else {
            return self.leaf();
        };
        match self.random.random_range(0..13) {
            0 => self.map(depth),
            1..=3 => self.join(depth),
            4 | 5 => self.subquery(depth),
            6..=8 => self.aggregate(depth),
            9 => self.set_operation(depth),
            10 => self.window(depth),
            11 => self.limit(depth),
            _ => self.shared(depth),
        }
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(self.random).expect("there are choices")
    }

    fn shuffled<const N: usize>(&mut self, mut items: [&'static str; N]) -> [&'static str; N] {
        items.shuffle(self.random);
        items
    }

    fn from(&mut self, depth: usize, alias: &str) -> String {
        let depth = self.random.random_range(depth.saturating_sub(1)..=depth);
        format!("({}) {alias}", self.query(depth))
    }

    fn leaf(&mut self) -> String {
        if self.random.random_bool(0.2)
            && let Some(view) = self.views.choose(self.random)
        {
            return format!("SELECT * FROM {view}");
        }
        let [a, b, c] = match self.random.random_bool(0.6) {
            true => ["k", "x", "y"],
            false => self.shuffled(["k", "x", "y"]),
        };
        let table = self.pick(&TABLES).name;
        format!("SELECT {a} AS a, {b} AS b, {c} AS c, s AS t FROM {table}")
    }

    fn number(&mut self, alias: &str) -> String {
        let [one, other, _] = self.shuffled(NUMBERS).map(|name| format!("{alias}.{name}"));
        match self.random.random_range(0..14) {
            0 => format!("{one} + {other}"),
            1 => format!("{one} % 3"),
            2 => format!("COALESCE({one}, 0)"),
            3 => format!("CASE WHEN {one} > 2 THEN {other} END"),
            4 => format!("LENGTH({alias}.t)"),
            5 if self.random.random_bool(0.3) => self.pick(&["1", "NULL"]).to_owned(),
            _ => one,
        }
    }

    fn condition(&mut self, alias: &str) -> String {
        let (value, bound) = (self.number(alias), self.random.random_range(0..5));
        match self.random.random_range(0..6) {
            0 => format!("{value} IS NOT NULL"),
            1 => format!("({value} IS NULL OR {alias}.t <> 'x')"),
            _ => format!("{value} {} {bound}", self.pick(&["<", ">", "<>", ">="])),
        }
    }

    fn join_condition(&mut self) -> String {
        let equality = |maker: &mut Self| match maker.random.random_range(0..8) {
            0 => "l.t = r.t".to_owned(),
            1 => format!("{} <=> {}", maker.number("l"), maker.number("r")),
            2 | 3 => format!("l.{} = r.a", maker.pick(&NUMBERS)),
            _ => format!("{} = {}", maker.number("l"), maker.number("r")),
        };
        let first = equality(self);
        let side = self.pick(&["l", "r"]);
        match self.random.random_range(0..10) {
            0 | 1 => format!("{first} AND {}", equality(self)),
            2 | 3 => format!("{first} AND {} < {}", self.number("l"), self.number("r")),
            4 => format!("{first} AND {}", self.condition(side)),
            5 if self.random.random_bool(0.4) => "l.a > r.b + 2".to_owned(),
            _ => first,
        }
    }

    fn map(&mut self, depth: usize) -> String {
        let [a, b, c] = [(); 3].map(|()| self.number("l"));
        let (from, condition) = (self.from(depth, "l"), self.condition("l"));
        let text = self.pick(&["t", "UPPER(t)", "'z'"]);
        format!("SELECT {a} AS a, {b} AS b, {c} AS c, {text} AS t FROM {from} WHERE {condition}")
    }

    fn join(&mut self, depth: usize) -> String {
        let (left, right) = (self.from(depth, "l"), self.from(depth, "r"));
        let kind = self.pick(&["INNER", "INNER", "LEFT", "LEFT", "RIGHT", "FULL"]);
        let side = self.pick(&["l", "r"]);
        let (on, c) = (self.join_condition(), self.number(side));
        format!("SELECT l.a, r.a AS b, {c} AS c, {side}.t FROM {left} {kind} JOIN {right} ON {on}")
    }

    fn subquery(&mut self, depth: usize) -> String {
        let (outer, inner) = (self.from(depth, "l"), self.from(depth, "r"));
        let (on, value, own) = (self.join_condition(), self.number("r"), self.number("l"));
        let (not, total) = (self.pick(&["", "NOT"]), self.total("r"));
        let test = match self.random.random_range(0..8) {
            0 | 1 => format!("{not} EXISTS (SELECT 1 FROM {inner} WHERE {on})"),
            2 => format!("{own} {not} IN (SELECT {value} FROM {inner})"),
            3 => format!("{own} {not} IN (SELECT {value} FROM {inner} WHERE {on})"),
            4 | 5 => format!("{own} < (SELECT {total} FROM {inner} WHERE {on})"),
            6 => format!("{own} <= (SELECT {value} FROM {inner} WHERE {on} ORDER BY 1 LIMIT 1)"),
            _ => format!("{own} <= (SELECT {total} FROM {inner})"),
        };
        match self.random.random_bool(0.7) {
            true => format!("SELECT * FROM {outer} WHERE {test}"),
            false => format!("SELECT a, b, ({test}) + 0 AS c, t FROM {outer}"),
        }
    }

    fn total(&mut self, alias: &str) -> String {
        let value = self.number(alias);
        match self.random.random_range(0..14) {
            0 | 1 => "COUNT(*)".to_owned(),
            2 => format!("FLOOR(AVG({value}) * 4)"),
            3 => format!("COUNT(DISTINCT {value})"),
            4 => format!("SUM(DISTINCT {value})"),
            5 => format!("COUNT(DISTINCT {value}, {alias}.t)"),
            6 => format!("LENGTH(GROUP_CONCAT({alias}.t))"),
            _ => format!(
                "{}({value})",
                self.pick(&["SUM", "SUM", "COUNT", "MIN", "MAX"])
            ),
        }
    }

    fn aggregate(&mut self, depth: usize) -> String {
        let (from, [one, other, _]) = (self.from(depth, "l"), self.shuffled(NUMBERS));
        let [a, b, c] = [(); 3].map(|()| self.total("l"));
        let having = match self.random.random_bool(0.2) {
            true => format!("HAVING {} > 1", self.total("l")),
            false => String::new(),
        };
        let (items, groups) = match self.random.random_range(0..10) {
            0 => (
                format!("{a} AS a, {b} AS b, {c} AS c, MIN(t) AS t"),
                String::new(),
            ),
            1 => {
                return format!(
                    "SELECT DISTINCT {one} AS a, {other} % 2 AS b, 0 AS c, t FROM {from}"
                );
            }
            2 => (
                format!("{a} AS a, {b} AS b, {c} AS c, t"),
                "GROUP BY t".to_owned(),
            ),
            3 => (
                format!("{a} AS a, {b} AS b, {c} AS c, MAX(t) AS t"),
                format!("GROUP BY l.{one}"),
            ),
            4 => (
                format!("l.{one} AS a, GROUPING(l.t) AS b, {c} AS c, t"),
                format!("GROUP BY l.{one}, l.t WITH ROLLUP"),
            ),
            5 | 6 => (
                format!("l.{one} AS a, l.{other} AS b, {c} AS c, MAX(t) AS t"),
                format!("GROUP BY l.{one}, l.{other}"),
            ),
            _ => (
                format!("l.{one} AS a, {b} AS b, {c} AS c, 'g' AS t"),
                format!("GROUP BY l.{one}"),
            ),
        };
        format!("SELECT {items} FROM {from} {groups} {having}")
    }

    fn set_operation(&mut self, depth: usize) -> String {
        let (left, right) = (self.from(depth, "l"), self.from(depth, "r"));
        let all = [
            "UNION ALL",
            "UNION ALL",
            "UNION",
            "UNION",
            "EXCEPT",
            "INTERSECT",
            "EXCEPT ALL",
        ];
        format!(
            "SELECT * FROM {left} {} SELECT * FROM {right}",
            self.pick(&all)
        )
    }

    fn order(&mut self) -> String {
        let keys = self.shuffled(["l.a", "l.b", "l.c", "l.t"]);
        keys.map(|key| format!("{key} {}", self.pick(&["ASC", "DESC"])))
            .join(", ")
    }

    fn window(&mut self, depth: usize) -> String {
        let (from, order, value) = (self.from(depth, "l"), self.order(), self.number("l"));
        let groups = match self.random.random_range(0..6) {
            0 => String::new(),
            1 => "PARTITION BY l.t, l.b".to_owned(),
            2 => "PARTITION BY l.c % 2".to_owned(),
            _ => format!("PARTITION BY l.{}", self.pick(&NUMBERS)),
        };
        let call = match self.random.random_range(0..5) {
            0 => format!("SUM({value}) OVER ({groups} ORDER BY l.a)"),
            1 => format!("RANK() OVER ({groups} ORDER BY l.c) + COUNT(*) OVER (PARTITION BY l.b)"),
            2 => format!("LAG(l.b) OVER ({groups} ORDER BY {order})"),
            _ => {
                let place = format!("ROW_NUMBER() OVER ({groups} ORDER BY {order}) AS place");
                return format!(
                    "SELECT a, b, c, t FROM (SELECT *, {place} FROM {from}) p WHERE place <= 2"
                );
            }
        };
        format!("SELECT a, b, {call} AS c, t FROM {from}")
    }

    fn limit(&mut self, depth: usize) -> String {
        let (from, order) = (self.from(depth, "l"), self.order());
        let (rows, skipped) = (self.pick(&[1, 3, 6]), self.pick(&[0, 0, 2]));
        format!("SELECT * FROM {from} ORDER BY {order} LIMIT {rows} OFFSET {skipped}")
    }

    /// A common table expression that is joined with itself.
    fn shared(&mut self, depth: usize) -> String {
        let (query, on) = (self.query(depth), self.join_condition());
        let kind = self.pick(&["INNER", "LEFT"]);
        format!(
            "WITH w AS ({query}) SELECT l.a, r.a AS b, l.c, r.t FROM w l {kind} JOIN w r ON {on}"
        )
    }
}
