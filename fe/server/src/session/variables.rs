//! Session variables and user variables.

use std::collections::BTreeMap;

use datafusion::common::ScalarValue;
use freshet_common::value::to_text;
use freshet_common::{Result, TimeZone, bail, error};
use freshet_mysql::{Response, SERVER_VERSION};
use freshet_syntax::{Cell, Scope, Setting};
use futures::TryStreamExt;
use sqlparser::ast::Expr;

const UTF8_NAMES: [&str; 3] = ["utf8mb4", "utf8mb3", "utf8"];

#[derive(Clone)]
pub struct Variables {
    pub autocommit: bool,
    pub time_zone: TimeZone,
    pub show_hidden_columns: bool,
    pub enable_unique_key_partial_update: bool,
    user: BTreeMap<String, ScalarValue>,
}

impl Default for Variables {
    fn default() -> Self {
        Self {
            autocommit: true,
            time_zone: TimeZone::system(),
            show_hidden_columns: false,
            enable_unique_key_partial_update: false,
            user: BTreeMap::new(),
        }
    }
}

impl Variables {
    /// Every system variable as SHOW VARIABLES has it, in order of name.
    pub fn shown(&self) -> Result<Vec<(&'static str, String)>> {
        let text = |(name, value): (_, ScalarValue)| match value {
            ScalarValue::Boolean(Some(flag)) => Ok((name, flag.to_string())),
            value if value.is_null() => Ok((name, String::new())),
            value => Ok((name, text_of(&value)?)),
        };
        self.all().into_iter().map(text).collect()
    }

    fn all(&self) -> BTreeMap<&'static str, ScalarValue> {
        let number = |value: i64| ScalarValue::from(value);
        BTreeMap::from([
            ("autocommit", self.autocommit.into()),
            (
                "enable_unique_key_partial_update",
                self.enable_unique_key_partial_update.into(),
            ),
            ("show_hidden_columns", self.show_hidden_columns.into()),
            ("time_zone", self.time_zone.to_string().into()),
            // The rest cannot be changed. Shells and drivers read them when they connect.
            ("auto_increment_increment", number(1)),
            ("character_set_client", "utf8mb4".into()),
            ("character_set_connection", "utf8mb4".into()),
            ("character_set_database", "utf8mb4".into()),
            ("character_set_results", "utf8mb4".into()),
            ("character_set_server", "utf8mb4".into()),
            ("collation_connection", "utf8mb4_0900_bin".into()),
            ("lower_case_table_names", number(0)),
            ("max_allowed_packet", number(64 << 20)),
            ("socket", ScalarValue::Utf8(None)),
            ("sql_mode", "ONLY_FULL_GROUP_BY,STRICT_TRANS_TABLES".into()),
            ("system_time_zone", TimeZone::system().to_string().into()),
            ("transaction_isolation", "READ-COMMITTED".into()),
            ("version", SERVER_VERSION.into()),
            ("version_comment", "Freshet".into()),
            // MySQL's largest value, since idle connections are never closed.
            ("wait_timeout", number(31_536_000)),
        ])
    }

    /// `computed` is the value of the setting's [`expression_of`], if it has one.
    pub fn set(&mut self, setting: &Setting, computed: Option<ScalarValue>) -> Result<()> {
        match setting {
            Setting::User { name, .. } => {
                self.user
                    .insert(name.clone(), computed.unwrap_or(ScalarValue::Null));
            }
            Setting::Names {
                character_set: Some(name),
                ..
            } if !UTF8_NAMES.contains(&&**name) => {
                bail!(
                    Unsupported,
                    "Character set '{name}' is not supported; text is always utf8mb4"
                );
            }
            Setting::Names { .. } => {}
            Setting::System {
                scope: Scope::Global,
                name,
                ..
            } => {
                bail!(
                    Unsupported,
                    "SET GLOBAL is not supported; set '{name}' for the session"
                );
            }
            Setting::System { name, value, .. } => {
                let text = match (computed, value) {
                    (Some(value), _) => text_of(&value)?,
                    (None, Cell::Text(text) | Cell::Number(text)) => text.clone(),
                    (None, _) => text_of(&Self::default().value_of(name)?)?,
                };
                self.set_system(name, &text)?;
            }
        }
        Ok(())
    }

    fn set_system(&mut self, name: &str, text: &str) -> Result<()> {
        let flag = || match text.to_ascii_lowercase().as_str() {
            "1" | "on" | "true" => Ok(true),
            "0" | "off" | "false" => Ok(false),
            _ => bail!(
                BadVariableValue,
                "Variable '{name}' can't be set to the value of '{text}'"
            ),
        };
        let flag: Result<bool> = flag();
        match name {
            "autocommit" => self.autocommit = flag?,
            "enable_unique_key_partial_update" => self.enable_unique_key_partial_update = flag?,
            "show_hidden_columns" => self.show_hidden_columns = flag?,
            "time_zone" => self.time_zone = text.parse()?,
            _ => {
                let fixed = text_of(&self.value_of(name)?)?;
                if !fixed.eq_ignore_ascii_case(text) {
                    bail!(
                        Unsupported,
                        "Changing '{name}' from '{fixed}' is not supported"
                    );
                }
            }
        }
        Ok(())
    }

    fn value_of(&self, name: &str) -> Result<ScalarValue> {
        let value = self.all().remove(name);
        value.ok_or_else(|| error!(UnknownVariable, "Unknown system variable '{name}'"))
    }
}

impl freshet_planner::Variables for Variables {
    fn system(&self, name: &str) -> Result<ScalarValue> {
        self.value_of(name)
    }

    fn user(&self, name: &str) -> ScalarValue {
        self.user.get(name).cloned().unwrap_or(ScalarValue::Null)
    }
}

/// What must be evaluated before a setting can be made.
pub fn expression_of(setting: &Setting) -> Option<Expr> {
    match setting {
        Setting::Names { .. }
        | Setting::System {
            value: Cell::Text(_) | Cell::Number(_),
            ..
        } => None,
        Setting::System { value, .. } | Setting::User { value, .. } => value.clone().into_expr(),
    }
}

/// The value of a query that selects one expression from no table.
pub async fn only_value(response: Response) -> Result<ScalarValue> {
    if let Response::Rows { mut batches, .. } = response {
        while let Some(batch) = batches.try_next().await? {
            if batch.num_rows() > 0 {
                return ScalarValue::try_from_array(batch.column(0), 0)
                    .map_err(freshet_common::Error::internal);
            }
        }
    }
    bail!(Internal, "an expression has no value")
}

fn text_of(value: &ScalarValue) -> Result<String> {
    let array = value.to_array().map_err(freshet_common::Error::internal)?;
    let text = to_text(&array)?;
    Ok(text.iter().next().flatten().unwrap_or("NULL").to_owned())
}
