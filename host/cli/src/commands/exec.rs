//! `opdock exec`: runs a graph file once, and saves or shows its outputs.

use std::path::PathBuf;

use anyhow::Result;
use half::{bf16, f16};
use opdock::{Array, DType, Data};
use serde_json::{Value as Json, json};

use crate::global::Global;
use crate::graph_file::{Loaded, tensor_file};
use crate::output;
use crate::profile::ProfileArgs;

/// The values of an output that are shown.
const SHOWN: usize = 8;

#[derive(clap::Args)]
pub struct Args {
    /// The graph file
    #[arg(value_name = "GRAPH.json")]
    graph: PathBuf,
    /// A safetensors file with the inputs, by name [default: seeded random values]
    #[arg(long, value_name = "FILE")]
    inputs: Option<PathBuf>,
    /// The safetensors file to write the outputs to
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The seed of the random inputs
    #[arg(long, value_name = "S", default_value_t = 0, conflicts_with = "inputs")]
    seed: u64,
    #[command(flatten)]
    profile: ProfileArgs,
}

pub fn run(args: &Args, global: &Global) -> Result<()> {
    let mut profiler = args.profile.start(global)?;
    let loaded = match &args.inputs {
        Some(inputs) => Loaded::with_inputs(&args.graph, &profiler.registry, inputs)?,
        None => Loaded::seeded(&args.graph, &profiler.registry, args.seed)?,
    };
    let mut session = loaded.plan(&profiler.workspace)?.compile()?;
    let mut run = session.start();
    loaded.write_inputs(&mut run)?;
    run.execute()?;
    let outputs = loaded.read_outputs(&mut run)?;
    profiler.keep("graph");
    if let Some(path) = &args.output {
        tensor_file::write(path, &outputs)?;
    }

    if global.json {
        let describe = |(name, array): &(&str, Array)| {
            let first: Vec<_> = first_values(array)
                .iter()
                .map(|text| text.parse().unwrap_or_else(|_| json!(text)))
                .collect::<Vec<Json>>();
            json!({ "name": name, "dtype": array.dtype.name(), "shape": array.shape[..], "first_values": first })
        };
        let outputs: Vec<_> = outputs.iter().map(describe).collect();
        return profiler.finish(Some(json!({ "outputs": outputs })));
    }
    let row = |(name, array): &(&str, Array)| {
        let more = if array.len() > SHOWN { " …" } else { "" };
        [name.to_string(), array.ty().to_string(), first_values(array).join(" ") + more]
    };
    output::table(&outputs.iter().map(row).collect::<Vec<_>>())?;
    profiler.finish(None)
}

fn first_values(array: &Array) -> Vec<String> {
    fn shown<T: bytemuck::Pod + std::fmt::Debug>(bytes: &[u8]) -> Vec<String> {
        let values =
            bytes.chunks_exact(size_of::<T>()).take(SHOWN).map(bytemuck::pod_read_unaligned::<T>);
        values.map(|value| format!("{value:?}")).collect()
    }

    let bytes = array.as_bytes();
    match array.dtype {
        DType::F32 => shown::<f32>(bytes),
        DType::F16 => shown::<f16>(bytes),
        DType::BF16 => shown::<bf16>(bytes),
        DType::I32 => shown::<i32>(bytes),
        DType::I64 => shown::<i64>(bytes),
        dtype => {
            let first_block = bytes.get(..dtype.block_bytes()).unwrap_or_default();
            let mut values = vec![0.0; dtype.block_len().min(array.len())];
            opdock::ops::blocks::decode(dtype, first_block, &mut values);
            shown::<f32>(values.as_bytes())
        }
    }
}
