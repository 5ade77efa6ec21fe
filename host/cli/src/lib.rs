//! The `opdock` command. Results go to standard output; progress, logs and errors to standard error.
//!
//! Its Rust items are internal to opdock, and may change in any release.
#![forbid(unsafe_code)]

mod arguments;
mod commands;
mod global;
mod graph_file;
mod layout;
mod log;
mod model;
mod output;
mod placement;
mod profile;
mod reply;
mod result_file;
mod units;

use std::io::ErrorKind;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

/// Runs tensor graphs and language models on backend plugins
#[derive(Parser)]
#[command(name = "opdock", version)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
    #[command(flatten, next_help_heading = "Options of every command")]
    global: global::Global,
}

/// Runs the process's command line. The status is 0 if it is done, 1 if it failed, and 2 if it is wrong.
pub fn main() -> ExitCode {
    opdock::serve_if_asked(std::env::args_os());
    let words = arguments::subcommand_first(&Cli::command(), std::env::args_os().collect());
    let Cli { command, global } = Cli::parse_from(words);
    log::start(global.verbose);
    let is_closed_pipe = |error: &anyhow::Error| {
        error
            .downcast_ref::<std::io::Error>()
            .is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
    };
    match command.run(&global) {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever reads the output, such as `head`, has had enough.
        Err(error) if is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            output::note(format_args!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}
