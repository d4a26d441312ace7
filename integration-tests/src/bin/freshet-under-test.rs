//! The `freshet` program with two additions for tests: it can exit when the test that started it
//! does, and a SQL function can make it panic.

use std::process::{self, ExitCode};
use std::{env, io, thread};

use freshet_integration_tests::REQUESTED_PANIC;
use freshet_types::{Error, Result};

fn main() -> ExitCode {
    if env::var_os(freshet_integration_tests::EXIT_WITH_STDIN).is_some() {
        thread::spawn(|| {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            process::exit(1);
        });
    }
    Error::set_injector(inject_error);
    freshet::main()
}

/// `inject_error(-1)` panics and `inject_error(-2)` gives an internal error. Other values pass.
fn inject_error(choice: i64) -> Result<()> {
    match choice {
        -1 => panic!("{REQUESTED_PANIC}"),
        -2 => Err(Error::internal("a test asked for this error")),
        // Only the test that checks that unexpected panics are noticed uses this value.
        -3 => panic!("a panic that counts as a bug"),
        _ => Ok(()),
    }
}
