//! Parsing values from text, converting them to a column's type, and formatting them as text.
//!
//! [`ColumnBuilder`] alone decides which values a column accepts. SQL writes, defaults and loads
//! all follow its rules, so a value is never accepted by one and refused by another.

mod builder;
mod conversion_error;
mod convert;
pub mod json;
mod parameter;
pub mod parse;
#[cfg(test)]
mod tests;
mod text;

pub use builder::ColumnBuilder;
pub use conversion_error::{ConversionError, quoted};
pub use convert::{convert, repeat};
pub use parameter::ParameterValue;
pub use text::{TextFormatter, to_text, write_float};
