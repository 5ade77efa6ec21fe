//! The `opdock` command, built in this package so that Cargo builds it before these tests.

fn main() -> std::process::ExitCode {
    opdock_cli::main()
}
