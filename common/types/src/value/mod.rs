//! Values: reading them from text, fitting them to columns, and showing them as text.
//!
//! [`ColumnBuilder`] alone decides what fits a column. SQL writes, defaults and loads all go by its
//! rules, so a value is never accepted one way and refused another.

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
pub use conversion_error::{Misfit, quoted};
pub use convert::{convert, repeat};
pub use parameter::Parameter;
pub use text::{TextFormatter, to_text, write_float};
