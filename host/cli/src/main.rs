//! The `opdock` binary.

fn main() -> std::process::ExitCode {
    opdock_cli::main()
}
