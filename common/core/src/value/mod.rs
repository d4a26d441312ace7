//! Values: reading them from text, fitting them to columns, and showing them as text.
