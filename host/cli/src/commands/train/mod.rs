//! `opdock train`: fine-tunes a model, and keeps the result and a checkpoint in a folder.

mod curve;
mod flags;

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use opdock::Bytes;
use opdock_models::DEFAULT_MODEL;
use opdock_models::train::{Dataset, FineTune, Saved, Settings};
use serde_json::json;
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::global::Global;
use crate::profile::{ProfileArgs, Profiler};
use crate::{model, output};

const CURVE: &str = "loss.svg";

#[derive(clap::Args)]
pub struct Args {
    /// A GGUF file, a folder in Hugging Face's layout, org/name or org/name/file.gguf
    #[arg(short, long, default_value = DEFAULT_MODEL)]
    model: PathBuf,
    /// Plain text, or JSON Lines with "text", "tokens" or "messages"
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// The folder for the adapter or the model, the checkpoint and the loss curve
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Train this adapter, in peft's format, and not a new one
    #[arg(long, value_name = "DIR", conflicts_with_all = ["lora_rank", "lora_alpha"])]
    lora: Option<PathBuf>,
    #[command(flatten)]
    flags: flags::Flags,
    /// More data that is only evaluated
    #[arg(long, value_name = "FILE")]
    holdout_data: Option<PathBuf>,
    /// Evaluate and save after every so many steps, and after the last
    #[arg(long, value_name = "N", default_value = "100")]
    save_every: NonZeroU32,
    /// Go on from the folder's checkpoint, with its settings unless they are given again
    #[arg(long)]
    resume: bool,
    /// Start anew in a folder that holds a checkpoint, an adapter or a model
    #[arg(long, conflicts_with = "resume")]
    overwrite: bool,
    #[command(flatten)]
    profile: ProfileArgs,
}

pub fn run(args: &Args, global: &Global) -> Result<()> {
    let mut profiler = args.profile.start(global)?;
    let mut tune = prepare(args, &profiler)?;
    // The first signal ends the run after its step, and a second ends it at once.
    let stopped = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_conditional_shutdown(signal, 1, Arc::clone(&stopped))?;
        signal_hook::flag::register(signal, Arc::clone(&stopped))?;
    }
    let (steps, first) = (tune.steps(), tune.history().len());
    let bar = output::counting_bar(steps as usize, "training").with_position(first as u64);
    let mut saved = None;
    while !tune.is_done() && !stopped.load(Ordering::Relaxed) {
        profiler.discard();
        let started = Instant::now();
        let step = tune.step().map_err(|error| with_fallback(error.into(), args))?;
        let (tps, number) =
            (step.tokens as f64 / started.elapsed().as_secs_f64(), tune.history().len());
        if tune.is_done() {
            profiler.keep_first(tune.settings().accumulate, "gradients");
            profiler.keep("update");
        }
        let is_due = number.is_multiple_of(args.save_every.get() as usize) || tune.is_done();
        let holdout = if is_due { tune.evaluate() } else { Ok(None) };
        let holdout = holdout.map_err(|error| with_fallback(error.into(), args))?;
        let (loss, rate) = (step.loss, step.rate);
        let reported = bar.suspend(|| match global.json {
            true => output::json(&json!({
                "step": number, "loss": loss, "tps": tps, "lr": rate, "holdout_loss": holdout,
            })),
            false => output::line(format_args!(
                "step {number}/{steps}: loss {loss:.4}, rate {rate:.2e}, {tps:.0} tokens/s{}",
                holdout.map(|loss| format!(", held-out loss {loss:.4}")).unwrap_or_default()
            )),
        });
        bar.inc(1);
        // Output that cannot be written ends the run, but not before its work is safe.
        let reported = output::even_unread(reported);
        if is_due || reported.is_err() {
            save(&mut tune, args)?;
            saved = Some(number);
        }
        reported?;
    }
    drop(bar);
    let (done, folder) = (tune.history().len(), args.output.display());
    if saved != Some(done) {
        save(&mut tune, args)?;
    }
    if !tune.is_done() {
        bail!("stopped after step {done} of {steps}, and saved in {folder}; --resume goes on");
    }
    output::note(format_args!("saved in {folder}"));
    let results = (global.json && profiler.is_on()).then(|| json!({}));
    profiler.finish(results)
}

/// Reads everything, plans, and loads. What can be refused is refused before memory is taken.
fn prepare(args: &Args, profiler: &Profiler) -> Result<FineTune> {
    let folder = args.output.display();
    let saved = if args.resume { Saved::find(&args.output)? } else { None };
    ensure!(
        saved.is_some() || args.overwrite || !FineTune::would_replace(&args.output),
        "{folder} holds a checkpoint, an adapter or a model; {} --overwrite, or name another folder",
        if args.resume { "there is no checkpoint to resume, so add" } else { "add --resume or" }
    );
    let settings = args.flags.over(saved.as_ref().map_or(&Settings::default(), Saved::settings))?;
    let model = model::open(&args.model, args.lora.as_deref())?;
    let read = |path| Dataset::read(path, &model, &settings);
    let (data, unseen) = (read(&args.data)?, args.holdout_data.as_ref().map(read).transpose()?);
    let too_long =
        data.long_records().iter().max().map(|longest| (data.long_records().len(), *longest));
    let (sequences, scored) = (data.len(), data.scored());
    let mut tune = FineTune::new(model, profiler.workspace.clone(), data, settings)?;
    unseen.into_iter().for_each(|data| tune.hold_out(data));
    saved.iter().try_for_each(|saved| tune.check_resumable(saved))?;
    std::fs::create_dir_all(&args.output).with_context(|| format!("cannot make {folder}"))?;
    draw(&tune, args, saved.is_none())?;

    let trainer = tune.trainer();
    let trained: usize = trainer.parameters().iter().map(|parameter| parameter.values.len()).sum();
    output::note(format_args!(
        "training {trained} values on {sequences} sequences, with {scored} scored tokens"
    ));
    if let Some((count, longest)) = too_long {
        output::note(format_args!(
            "note: long records ({count}) are cut into parts that do not see each other; --seq {longest} holds them whole"
        ));
    }
    for (device, bytes) in trainer.memory() {
        output::note(format_args!("{device} holds {}", Bytes(bytes)));
    }
    if trainer.recomputes() {
        output::note("memory is short, so each layer is computed again for its gradients");
    }
    tune.prepare(crate::placement::progress())?;
    match &saved {
        Some(saved) => {
            tune.resume(saved)?;
            output::note(format_args!("resuming after step {}", tune.history().len()));
        }
        None if args.resume => output::note("there is no checkpoint yet, so this is the start"),
        // A later --resume must not find the run that this one replaces.
        None if FineTune::would_replace(&args.output) => save(&mut tune, args)?,
        None => {}
    }
    Ok(tune)
}

fn save(tune: &mut FineTune, args: &Args) -> Result<()> {
    tune.save(&args.output).map_err(|error| with_fallback(error.into(), args))?;
    draw(tune, args, true)
}

/// Drawing the empty curve first shows that the folder can be written.
fn draw(tune: &FineTune, args: &Args, is_current: bool) -> Result<()> {
    let path = args.output.join(CURVE);
    let written =
        if is_current { std::fs::write(&path, curve::svg(tune.history())) } else { Ok(()) };
    written.with_context(|| format!("cannot write {}", path.display()))
}

/// Says which checkpoint outlives the failure.
fn with_fallback(error: anyhow::Error, args: &Args) -> anyhow::Error {
    match Saved::find(&args.output) {
        Ok(Some(saved)) => {
            anyhow::anyhow!("{error:#}; {} keeps step {}", args.output.display(), saved.steps())
        }
        _ => error,
    }
}
