//! The commands, one to a file. Each has its `Args`, and a `run` that takes them.

mod bench;
mod calibrate;
mod chat;
mod check;
mod devices;
mod diff;
mod exec;
mod export;
mod inspect;
mod logits;
mod new_plugin;
mod ops;
mod perplexity;
mod plan;
mod report;
mod run;
mod supports;
mod train;

use crate::global::Global;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Stream a model's reply to a prompt
    Run(run::Args),
    /// Talk with a model; Ctrl-C stops a reply, and Ctrl-D ends the conversation
    Chat(chat::Args),
    /// Write a model's logits for some tokens as a NumPy file
    Logits(logits::Args),
    /// Measure how well a model predicts a text
    Perplexity(perplexity::Args),
    /// Fine-tune a model: a LoRA adapter, or every weight
    Train(train::Args),
    /// Write a model as one GGUF file, with an adapter merged into it
    Export(export::Args),
    /// Show a model's settings, its tensors' types, and which devices can run it
    Inspect(inspect::Args),
    /// Time a model or a graph file
    Bench(bench::Args),
    /// Run a graph file
    Exec(exec::Args),
    /// Show where each node of a graph file or a model runs, and why
    Plan(plan::Args),
    /// List the devices, the plugins' options, and the plugins that were skipped
    Devices(devices::Args),
    /// Measure the devices and the links between them, for the planner's predictions
    Calibrate(calibrate::Args),
    /// Ask the devices which ops and dtypes they support
    Ops(ops::Args),
    /// Ask the devices about one node
    Supports(supports::Args),
    /// Test the devices against an f64 oracle, with the conformance kit
    Check(check::Args),
    /// Write a small, complete plugin as a project to start from
    NewPlugin(new_plugin::Args),
    /// Name the first node of a model or a graph file where two devices disagree
    Diff(diff::Args),
    /// Gather what a bug report needs: versions, drivers, heaps, options and the plan
    Report(report::Args),
}

impl Command {
    pub fn run(self, global: &Global) -> anyhow::Result<()> {
        match self {
            Self::Run(args) => run::run(&args, global),
            Self::Chat(args) => chat::run(&args, global),
            Self::Logits(args) => logits::run(&args, global),
            Self::Perplexity(args) => perplexity::run(&args, global),
            Self::Train(args) => train::run(&args, global),
            Self::Export(args) => export::run(&args, global),
            Self::Inspect(args) => inspect::run(&args, global),
            Self::Bench(args) => bench::run(&args, global),
            Self::Exec(args) => exec::run(&args, global),
            Self::Plan(args) => plan::run(&args, global),
            Self::Devices(args) => devices::run(&args, global),
            Self::Calibrate(args) => calibrate::run(&args, global),
            Self::Ops(args) => ops::run(&args, global),
            Self::Supports(args) => supports::run(&args, global),
            Self::Check(args) => check::run(&args, global),
            Self::NewPlugin(args) => new_plugin::run(&args, global),
            Self::Diff(args) => diff::run(&args, global),
            Self::Report(args) => report::run(&args, global),
        }
    }
}
