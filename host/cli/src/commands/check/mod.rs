//! `opdock check`: runs the conformance kit on each device.

mod report;
mod rerun;

use std::num::{NonZeroU64, NonZeroUsize};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use opdock::{Policy, Registry};
use opdock_check::{Case, Target, cases, workers};

use crate::global::Global;
use crate::model::ModelArgs;
use crate::output;
use report::Report;
use rerun::Rerun;

#[derive(clap::Args)]
pub struct Args {
    /// Only the cases that hold one of these ops, alone or in a pattern
    #[arg(long, value_delimiter = ',')]
    op: Vec<String>,
    /// Only these cases or groups, such as mul_mat/17, mul_mat or fused
    #[arg(long, value_delimiter = ',')]
    case: Vec<String>,
    /// Chooses the cases' shapes and values
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Only about this many of the cases, chosen by the seed
    #[arg(long, value_name = "N")]
    sample: Option<usize>,
    /// Add tensors past 4 GiB; this needs about 17 GiB of memory
    #[arg(long)]
    large: bool,
    /// List the cases, and run none
    #[arg(long)]
    list: bool,
    /// Worker processes for each device [default: half the cores, at most 8]
    #[arg(long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    /// Fail a case that takes a device longer than this
    #[arg(long, value_name = "SECONDS", default_value = "120")]
    timeout: NonZeroU64,
    /// Run the cases in this process, for a debugger; a crash then ends the run
    #[arg(long)]
    in_process: bool,
    /// Be a worker for the one device given
    #[arg(long, hide = true)]
    worker: bool,
    #[command(flatten, next_help_heading = "To check a model's own shapes instead")]
    model: Option<ModelArgs>,
}

pub fn run(args: &Args, global: &Global) -> Result<()> {
    // A failed self-test would hide from the kit the very tier that is wrong.
    let global = &Global { no_self_test: true, ..global.clone() };
    let registry = if args.worker { global.quiet_registry() } else { global.registry() }?;
    // Else the devices that did load would pass in the place of the one that was meant.
    if let Some(named) = registry.broken().iter().find(|file| global.plugin.contains(&file.path)) {
        anyhow::bail!("cannot check {}: it did not load", named.path.display());
    }
    let cases = args.select(args.cases(&registry, global)?, &registry)?;
    if args.list {
        return report::list(&cases, global.json);
    }
    let devices = global.devices(&registry)?;
    let target = |device: &str| {
        Target::new(&registry, device).with_memory_limits(global.memory_limit.clone())
    };
    // A wrong policy, or no device at all, is one error and not a failure of every case.
    registry.workspace(&global.policy())?;
    if let (true, [device]) = (args.worker, &devices[..]) {
        return Ok(workers::serve(&target(device.id()), &cases)?);
    }

    let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let jobs = args.jobs.map_or((cores / 2).clamp(1, 8), NonZeroUsize::get);
    let threads = global.threads.is_none().then_some((cores / jobs).max(2));
    let rerun = Rerun::of_this_command(threads.filter(|_| jobs > 1 && !args.in_process))?;
    let mut report = Report::new(&rerun, global);
    for device in &devices {
        let mut tally = report.start(device.id(), &cases);
        if args.in_process {
            let target = target(device.id());
            for case in &cases {
                let (start, verdict) = (Instant::now(), target.check(case));
                tally.add(case, verdict, start.elapsed())?;
            }
        } else {
            let (timeout, worker) =
                (Duration::from_secs(args.timeout.get()), || rerun.worker(device.id()));
            workers::run(&cases, jobs, timeout, worker, |case, verdict, time| {
                tally.add(case, verdict, time)
            })?;
        }
        output::even_unread(tally.finish())?;
    }
    report.finish()
}

impl Args {
    fn cases(&self, registry: &Registry, global: &Global) -> Result<Vec<Case>> {
        /// Decoding, a short ragged batch, and a batch of several tiles.
        const STEPS: [usize; 3] = [1, 7, 128];

        let Some(flags) = &self.model else {
            let mut all = cases::all(self.seed, self.large);
            for op in registry.own_ops() {
                let name = op.schema().name;
                let declares = |device: &opdock::Device| {
                    let ops =
                        registry.plugin(device.plugin()).map_or(&[][..], |plugin| plugin.own_ops());
                    ops.iter().any(|op| op.schema().name == name)
                };
                let is_asked = self.op.is_empty() || self.op.iter().any(|asked| asked == name);
                match cases::of_own_ops(&[op], self.seed) {
                    Ok(own) => all.extend(own),
                    // A fault in one plugin's declaration is no reason not to check others.
                    Err(error)
                        if is_asked
                            && !self.worker
                            && global.devices(registry)?.iter().any(declares) =>
                    {
                        return Err(error.into());
                    }
                    Err(_) => {}
                }
            }
            return Ok(all);
        };
        let model = flags.open()?;
        // Only the graphs are wanted, so any device will do to plan them.
        let anywhere = Policy::default().with_devices(["cpu"]);
        let mut context =
            model.context(registry.workspace(&anywhere)?, flags.options(&model, 512))?;
        let steps = STEPS.map(|tokens| tokens.min(context.batch()));
        let graphs = steps.into_iter().map(|tokens| Ok(context.plan(tokens)?.0));
        Ok(cases::of_graphs(&graphs.collect::<Result<Vec<_>>>()?, self.seed))
    }

    fn select(&self, mut cases: Vec<Case>, registry: &Registry) -> Result<Vec<Case>> {
        let is_named = |case: &Case, name: &String| {
            case.id() == *name
                || case.group == name
                || name == "fused" && case.group.starts_with(name)
        };
        for name in &self.case {
            ensure!(
                cases.iter().any(|case| is_named(case, name)),
                "there is no case {name:?}; --list shows them"
            );
        }
        let ops =
            self.op.iter().map(|op| Ok(registry.schema(&op.trim().to_ascii_lowercase())?.name));
        let ops = ops.collect::<Result<Vec<_>>>()?;
        cases.retain(|case| {
            (ops.is_empty() || ops.iter().any(|op| case.tests(op)))
                && (self.case.is_empty() || self.case.iter().any(|name| is_named(case, name)))
        });
        ensure!(!cases.is_empty(), "none of these cases holds {}", ops.join(" or "));
        Ok(match self.sample {
            Some(count) => cases::sample(cases, count, self.seed),
            None => cases,
        })
    }
}
