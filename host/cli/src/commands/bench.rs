//! `opdock bench`: times a model's prefill and decode, or the replays of a graph file.

use std::num::{NonZeroU32, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;
use opdock_models::{Context, Entry};
use serde_json::json;

use crate::global::Global;
use crate::graph_file::Loaded;
use crate::model::{ModelArgs, holding};
use crate::profile::{ProfileArgs, Profiler};
use crate::{output, placement};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// Time this graph file, with seeded inputs already in place, and not a model
    #[arg(long, value_name = "GRAPH.json", conflicts_with_all = ["model_flags", "prompt", "generate", "depth", "parallel"])]
    graph: Option<PathBuf>,
    /// Tokens in the prompt; 0 skips it
    #[arg(short, long, value_name = "N", default_value_t = 512)]
    prompt: u32,
    /// Single tokens to feed, each with its logits read back; 0 skips them
    #[arg(short = 'n', long, value_name = "N", default_value_t = 128)]
    generate: u32,
    /// Runs to take the median of
    #[arg(short, long, value_name = "N", default_value = "3")]
    runs: NonZeroU32,
    /// Tokens in the cache before each run
    #[arg(long, value_name = "D", default_value_t = 0)]
    depth: u32,
    /// Decode this many sequences together; the rate counts the tokens of all
    #[arg(long, value_name = "N", default_value = "1")]
    parallel: NonZeroUsize,
    #[command(flatten)]
    profile: ProfileArgs,
}

pub fn run(args: &Args, global: &Global) -> Result<()> {
    let profiler = args.profile.start(global)?;
    if profiler.is_on() {
        output::note("note: profiling slows the runs, and these times include that");
    }
    match &args.graph {
        Some(path) => time_graph(path, args.runs, profiler, global),
        None => time_model(args, profiler, global),
    }
}

fn time_model(args: &Args, mut profiler: Profiler, global: &Global) -> Result<()> {
    /// Steps that warm a decode up.
    const WARM_UP: usize = 4;

    let workspace = profiler.workspace.clone();
    let model = args.model.open()?;
    let [prompt, generate, depth] =
        [args.prompt, args.generate, args.depth].map(|count| count as usize);
    let (longest, sequences) = (depth + prompt.max(generate), args.parallel.get());
    let options = holding(&model, longest, args.model.options_or(longest))?;
    let batch = options.batch.min(prompt.max(depth)).max(sequences);
    let mut context =
        model.context(workspace, options.with_sequences(sequences).with_batch(batch))?;
    placement::load(&mut context, prompt.max(1))?;

    let mut random = fastrand::Rng::with_seed(1);
    let tokens: Vec<_> = (0..longest).map(|_| random.u32(..context.vocabulary() as u32)).collect();
    let (cached, fresh) = tokens.split_at(depth);
    for sequence in (0..sequences).filter(|_| depth > 0) {
        context.feed(sequence, cached)?;
    }
    let prefill =
        |context: &mut Context, count: usize| Ok(context.feed(0, &fresh[..count]).map(drop)?);
    let decode = |context: &mut Context, count: usize| {
        let mut entries = Vec::new();
        fresh[..count].iter().try_for_each(|&token| {
            entries.splice(.., (0..sequences).map(|sequence| Entry::new(sequence, token)));
            Ok(context.feed_batch(&entries).map(drop)?)
        })
    };
    let mut rate =
        |phase, work: &dyn Fn(&mut Context, usize) -> Result<()>, warm_up, count| -> Result<_> {
            let mut from_depth = |count| {
                (0..sequences).try_for_each(|sequence| context.truncate(sequence, depth))?;
                seconds(|| work(&mut context, count))
            };
            if count == 0 {
                return Ok(None);
            }
            from_depth(warm_up)?;
            profiler.discard();
            let seconds = median(args.runs, || from_depth(count))?;
            profiler.keep(phase);
            Ok(Some(count as f64 / seconds))
        };
    let prefill_tps = rate("prefill", &prefill, prompt, prompt)?;
    let decode_tps = rate("decode", &decode, generate.min(WARM_UP), generate)?
        .map(|rate| rate * sequences as f64);

    if global.json {
        return profiler
            .finish(Some(json!({ "prefill_tps": prefill_tps, "decode_tps": decode_tps })));
    }
    for (name, count, rate) in
        [("prefill", prompt, prefill_tps), ("decode", generate * sequences, decode_tps)]
    {
        if let Some(rate) = rate {
            output::line(format_args!("{name:7} {count:6} tokens {rate:10.1} tokens/s"))?;
        }
    }
    profiler.finish(None)
}

fn time_graph(
    path: &Path,
    runs: NonZeroU32,
    mut profiler: Profiler,
    global: &Global,
) -> Result<()> {
    /// A run is as many replays as take about this long, so that a tiny graph is not timed by one.
    const RUN_SECONDS: f64 = 0.05;

    let loaded = Loaded::seeded(path, &profiler.registry, 0)?;
    let mut session = loaded.plan(&profiler.workspace)?.compile()?;
    let mut run = session.start();
    loaded.write_inputs(&mut run)?;
    drop(loaded);
    let mut each_of = |replays: u32| -> Result<f64> {
        let replay = |_| run.execute().and_then(|()| run.finish());
        Ok(seconds(|| Ok((0..replays).try_for_each(replay)?))? / f64::from(replays))
    };
    each_of(1)?;
    let most = if profiler.is_on() { 1e2 } else { 1e6 };
    let replays = (RUN_SECONDS / each_of(1)?).clamp(1.0, most) as u32;
    profiler.discard();
    let seconds = median(runs, || each_of(replays))?;
    profiler.keep("graph");
    if !global.json {
        output::line(format_args!("{:.3?} a replay", std::time::Duration::from_secs_f64(seconds)))?;
    }
    profiler.finish(global.json.then(|| json!({ "seconds": seconds })))
}

fn seconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_secs_f64())
}

fn median(runs: NonZeroU32, mut measure: impl FnMut() -> Result<f64>) -> Result<f64> {
    let mut values = (0..runs.get()).map(|_| measure()).collect::<Result<Vec<_>>>()?;
    values.sort_by(f64::total_cmp);
    Ok(values[values.len() / 2].midpoint(values[(values.len() - 1) / 2]))
}
