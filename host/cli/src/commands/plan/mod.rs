//! `opdock plan`: where each node of a graph file or of a model's step runs, and why.
//!
//! `account` gathers the facts for each node of the graph; the other files are its four forms.

mod account;
mod dot;
mod html;
pub mod json;
pub mod text;

use std::path::{Path, PathBuf};

use anyhow::Result;
use opdock::{Graph, Plan, Registry, Workspace};
use opdock_models::ContextOptions;

use self::account::Account;
use crate::global::Global;
use crate::graph_file::Loaded;
use crate::model::ModelArgs;
use crate::{output, result_file};

#[derive(clap::Args)]
pub struct Args {
    /// A graph file [default: one step of the model]
    #[arg(value_name = "GRAPH.json", conflicts_with_all = ["model_flags", "step"])]
    graph: Option<PathBuf>,
    #[command(flatten)]
    model: ModelArgs,
    /// Plan the model's step for this many tokens
    #[arg(long, value_name = "TOKENS", default_value_t = 1)]
    step: usize,
    /// List every node of a model, and not the layers that are alike once
    #[arg(long)]
    nodes: bool,
    /// Write the graph for Graphviz, coloured by device
    #[arg(long, conflicts_with_all = ["json", "html"])]
    dot: bool,
    /// Write one self-contained page: the graph by device, the memory, and the reasons on click
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

pub fn run(args: &Args, global: &Global) -> Result<()> {
    let registry = global.registry()?;
    let planned = match &args.graph {
        Some(path) => Planned::graph_file(path, &registry, global)?,
        None => Planned::model(&args.model, args.step, &registry, global)?,
    };
    let account = planned.account();
    if let Some(path) = &args.html {
        result_file::write(path, &html::page(&account)?)?;
    }
    match &args.html {
        _ if global.json => Ok(output::json(&json::of(&account))?),
        Some(_) => text::summary(&account),
        None if args.dot => dot::write(&account),
        None => text::write(&account, args.nodes),
    }
}

/// A graph, planned with every device asked and calibrated.
pub struct Planned {
    title: String,
    is_model: bool,
    graph: Graph,
    plan: Plan,
    workspace: Workspace,
}

impl Planned {
    pub fn graph_file(path: &Path, registry: &Registry, global: &Global) -> Result<Self> {
        let loaded = Loaded::blank(path, registry)?;
        let workspace = explaining(registry, global)?;
        let (title, plan) = (file_name(path), loaded.plan(&workspace)?);
        Ok(Self { title, is_model: false, graph: loaded.graph().clone(), plan, workspace })
    }

    pub fn model(
        flags: &ModelArgs,
        tokens: usize,
        registry: &Registry,
        global: &Global,
    ) -> Result<Self> {
        let (workspace, model) = (explaining(registry, global)?, flags.open()?);
        let options = flags.options(&model, ContextOptions::DEFAULT_LENGTH);
        let mut context = model.context(workspace.clone(), options)?;
        let (graph, plan) = context.plan(tokens)?;
        let step = match tokens.min(context.batch()) {
            0 | 1 => "a decode step".to_owned(),
            tokens => format!("a step of {tokens} tokens"),
        };
        let title = format!("{}, {step}", file_name(flags.name()));
        Ok(Self { title, is_model: true, graph, plan, workspace })
    }

    pub fn account(&self) -> Account<'_> {
        Account::of(self)
    }
}

fn explaining(registry: &Registry, global: &Global) -> Result<Workspace> {
    Ok(registry.workspace(&global.policy().with_explain(true))?)
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned()
}
