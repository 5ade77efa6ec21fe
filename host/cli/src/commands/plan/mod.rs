//! `opdock plan`: where each node of a graph file or of a model's decode step runs, and why.

mod dot;
mod text;

use std::path::PathBuf;

use anyhow::Result;
use opdock::{Plan, PlannedCopy, PlannedNode, Precision};
use opdock_models::ContextOptions;
use serde_json::{Map, Value as Json, json};

use crate::global::Global;
use crate::graph_file::Loaded;
use crate::model::ModelArgs;
use crate::output;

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
    /// List every node of a model, and not each run of like layers once
    #[arg(long)]
    nodes: bool,
    /// Write the graph for Graphviz, coloured by device
    #[arg(long, conflicts_with = "json")]
    dot: bool,
}

pub fn run(args: &Args, global: &Global) -> Result<()> {
    let (graph, plan) = match &args.graph {
        Some(path) => {
            let loaded = Loaded::blank(path)?;
            (loaded.graph().clone(), loaded.plan(global)?)
        }
        None => {
            let (workspace, model) = (global.workspace()?, args.model.open()?);
            model
                .context(workspace, args.model.options(&model, ContextOptions::DEFAULT_LENGTH))?
                .plan(args.step)?
        }
    };
    if global.json {
        Ok(output::json(&plan_json(&plan))?)
    } else if args.dot {
        dot::write(&graph, &plan)
    } else {
        text::write(&plan, args.graph.is_none() && !args.nodes)
    }
}

fn plan_json(plan: &Plan) -> Json {
    let node = |node: &PlannedNode| {
        let refusals: Map<_, _> =
            node.refusals.iter().map(|(device, why)| (device.clone(), json!(why))).collect();
        json!({
            "name": node.name,
            "op": node.op,
            "device": node.device,
            "reason": node.reason,
            "refusals": refusals,
            "reduced_precision": node.precision == Precision::Reduced,
            "inserted": node.inserted,
            "group": node.group,
            "fusion": node.fusion,
        })
    };
    let copy = |copy: &PlannedCopy| json!({ "tensor": copy.tensor, "from": copy.from, "to": copy.to, "bytes": copy.bytes });
    json!({
        "nodes": plan.nodes().iter().map(node).collect::<Vec<_>>(),
        "copies": plan.copies().iter().map(copy).collect::<Vec<_>>(),
        "memory": plan.memory().iter().map(|used| (used.device.clone(), json!(used.total()))).collect::<Map<_, _>>(),
    })
}
