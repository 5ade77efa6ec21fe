//! A profile for a terminal: for each device a table, the slowest work first.

use std::collections::HashSet;

use anyhow::Result;

use super::phase::{Phase, Stage, Tally, Work};
use crate::layout::{self, shortened};
use crate::output;
use crate::units::{count, giga, time};

pub fn write(phase: &Phase, with_barriers: bool) -> Result<()> {
    let (runs, tallies) = (phase.runs.len(), phase.tallies());
    let (busy, predicted) = tallies.iter().fold((0.0, 0.0), |(busy, predicted), tally| {
        (busy + tally.seconds, predicted + tally.predicted_seconds)
    });
    let each = |seconds: f64| time(seconds / runs as f64);
    output::line("")?;
    output::line(format_args!(
        "{}: {} of {}; kernels and copies took {}, and {} was predicted",
        phase.name,
        count(runs, "run", "runs"),
        time(phase.seconds()),
        each(busy),
        each(predicted),
    ))?;

    let row = |tally: &Tally| {
        let Tally { work, calls, seconds, .. } = tally;
        let rate = |amount: f64| {
            if amount > 0.0 && *seconds > 0.0 { giga(amount / seconds) } else { "-".to_owned() }
        };
        let others = match work.names.len() {
            1 => String::new(),
            len => format!(" +{}", len - 1),
        };
        let name = work.names[0].trim_start_matches("blk.*.");
        [
            format!("  {}{others}", shortened(name, 21 - others.len())),
            shortened(&work.kernels.join(", "), 25),
            calls.div_ceil(runs).to_string(),
            time(seconds / *calls as f64),
            time(tally.predicted_seconds / *calls as f64),
            format!("{:.1}%", 100.0 * seconds / busy.max(f64::MIN_POSITIVE)),
            rate(tally.bytes),
            rate(tally.flops),
        ]
    };
    let (mut rows, mut seen) = (Vec::new(), HashSet::new());
    for device in
        tallies.iter().map(|tally| &tally.work.device).filter(|device| seen.insert(*device))
    {
        rows.push(
            [device, "kernel", "calls", "measured", "predicted", "share", "GB/s", "GFLOP/s"]
                .map(String::from),
        );
        rows.extend(tallies.iter().filter(|tally| tally.work.device == *device).map(row));
    }
    layout::table(&rows, 2)?;
    if with_barriers { barriers(phase.last_run()) } else { Ok(()) }
}

/// What ran between the barriers. A stage that repeats one of an earlier layer is only counted.
fn barriers(run: &[Stage]) -> Result<()> {
    output::line("")?;
    output::line(format_args!(
        "{} in the last run, one after each line:",
        count(run.len(), "barrier", "barriers")
    ))?;
    let (mut shown, mut works) = (HashSet::new(), HashSet::new());
    let is_new = |stage: &Stage| {
        if works.insert(Work::of(&stage.groups)) {
            shown.insert(stage.names().join("\n"));
        }
        shown.contains(&stage.names().join("\n"))
    };
    let news: Vec<_> = run.iter().zip(run.iter().map(is_new)).collect();
    for stretch in news.chunk_by(|a, b| !a.1 && !b.1) {
        let (stage, is_new) = stretch[0];
        if is_new {
            let groups = Vec::from_iter(stage.groups.iter().map(|group| group.names.join(" + ")));
            let (at, took) = (time(stage.start - run[0].start), time(stage.seconds));
            let line = format!(
                "  at {at:>7} for {took:>7} on {}: {}",
                stage.groups[0].device,
                groups.join(" | ")
            );
            output::line(shortened(&line, layout::WIDTH))?;
        } else {
            output::line(format_args!("  … {} as in earlier layers", stretch.len()))?;
        }
    }
    Ok(())
}
