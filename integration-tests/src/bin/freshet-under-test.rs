//! The `freshet` binary, except that it can be tied to the process that started it.

use std::process::{self, ExitCode};
use std::{env, io, thread};

fn main() -> ExitCode {
    if env::var_os(freshet_integration_tests::EXIT_WITH_STDIN).is_some() {
        thread::spawn(|| {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            process::exit(1);
        });
    }
    freshet::main()
}
