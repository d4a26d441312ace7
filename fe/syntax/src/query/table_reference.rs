//! Parses the parts of a table reference that sqlparser does not know: a table function's
//! parameters, `@form(...)`, time travel, PARTITION and TABLET.

use freshet_types::{Result, Tso};

use crate::error::unsupported;
use crate::lexer::TokenKind;
use crate::parser::Parser;
use crate::{Properties, QualifiedName, ReadMode, TableSource};

impl Parser<'_> {
    /// Parses what follows a table's name, up to its alias.
    pub(crate) fn source(&mut self, name: QualifiedName) -> Result<TableSource> {
        if self.at("(") {
            let name = name.to_string().to_lowercase();
            return Ok(TableSource::Function {
                name,
                parameters: self.parameters()?,
            });
        }
        let mut read = ReadMode::Present;
        if self.token.kind == TokenKind::Variable {
            let name = self.advance().text[1..].to_lowercase();
            read = ReadMode::Form {
                name,
                parameters: self.form_parameters()?,
            };
        }
        let (mut partitions, mut tablets) = (None, None);
        loop {
            if let Some(past) = self.time_travel()? {
                if std::mem::replace(&mut read, past) != ReadMode::Present {
                    return Err(unsupported(
                        "FOR ... AS OF together with another way to read",
                    ));
                }
            } else if partitions.is_none()
                && let Some(names) = self.partition_names()?
            {
                partitions = Some(names);
            } else if tablets.is_none() && self.at("TABLET (") {
                self.advance();
                tablets = Some(self.tuple(|parser| parser.unsigned("a tablet id"))?);
            } else {
                break;
            }
        }
        self.refuse("Reading a rollup with", &["INDEX"])?;
        Ok(TableSource::Table {
            name,
            read,
            partitions,
            tablets,
        })
    }

    fn parameters(&mut self) -> Result<Properties> {
        if self.at("(") && !self.at("( )") && !self.ahead().ahead().at("=") {
            let arguments = self.ahead();
            return Err(arguments.expected("parameters of the form \"name\" = \"value\""));
        }
        self.properties()
    }

    /// Parses the parameters of an `@form`. A bare argument becomes a name with no value, so that
    /// the code for that form can refuse it with a more exact message.
    fn form_parameters(&mut self) -> Result<Properties> {
        if self.at("( )") || self.ahead().ahead().at("=") {
            return self.properties();
        }
        self.tuple(|parser| {
            let argument = parser
                .number()
                .map_or_else(|| parser.word_or_string(), Ok)?;
            Ok((argument, String::new()))
        })
    }

    fn time_travel(&mut self) -> Result<Option<ReadMode>> {
        if !self.eat("FOR VERSION AS OF") {
            return self.if_after("FOR TIME AS OF", |parser| {
                parser.string().map(ReadMode::AsOfTime)
            });
        }
        Ok(Some(ReadMode::AsOfVersion(self.version()?)))
    }

    pub(crate) fn version(&mut self) -> Result<Tso> {
        self.unsigned("a version from 0 to 9223372036854775807")
            .map(Tso)
    }
}
