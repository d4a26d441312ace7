//! Loading files. `stream_load.rs` is the frontend's part in a Stream Load, and `load_data.rs` is
//! the LOAD DATA statement. `freshet-load` decodes the files for both.

mod commit;
mod load_data;
mod mapping;
mod stream_load;

pub use self::load_data::load_data;
pub use self::stream_load::StreamLoader;
