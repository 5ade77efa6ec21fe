//! Gets a plan its memory and its weights, and plans again where a device gives less than it promised.

use opdock_sdk::ErrorKind;

use super::compile::{Compiler, homes};
use super::{Bindings, Progress, Session, Stage};
use crate::workspace::{Budget, Form, Region};
use crate::{Bytes, Error, Plan, Result, lock};

/// Each attempt leaves a device at most seven eighths of the one before.
const MAX_ATTEMPTS: usize = 40;

pub fn compile(
    given: &Plan,
    bindings: &mut Bindings,
    report: &mut dyn FnMut(Progress),
) -> Result<Session> {
    let workspace = &given.workspace.0;
    let (mut replanned, mut first_failure) = (None, None);
    for _ in 0..MAX_ATTEMPTS {
        let plan = replanned.as_ref().unwrap_or(given);
        if plan.memory.generation != lock(&workspace.ledger).generation {
            replanned = Some(plan.again().map_err(|error| first_failure.clone().unwrap_or(error))?);
            continue;
        }
        let Err((region, error)) = allocate(plan) else {
            load(plan, report)?;
            let total = plan.schedule.steps.len();
            let report = |done| report(Progress { stage: Stage::Compile, done, total });
            let program = Compiler::new(plan, bindings)?.finish(report)?;
            return Ok(Session { workspace: given.workspace.clone(), program, replanned });
        };
        if !matches!(error, Error::Plugin { kind: ErrorKind::OutOfMemory, .. }) {
            return Err(error);
        }
        let (device, mut ledger) = (&region.slab.device, lock(&workspace.ledger));
        let tried = ledger.allocated(device) + region.slab.size();
        let bytes = tried - tried.div_ceil(8);
        tracing::info!("{error}; planning again with {} there", Bytes(bytes));
        let devices = workspace
            .members
            .iter()
            .position(|member| member.device == *device)
            .into_iter()
            .collect();
        ledger.budgets.push(Budget { devices, bytes, is_limit: false });
        ledger.take_back();
        first_failure.get_or_insert(error);
    }
    Err(first_failure
        .unwrap_or_else(|| Error::NoRoom("the devices' memory keeps changing".to_owned())))
}

/// Takes all the memory before any weight is loaded, so that a failure wastes nothing.
fn allocate(plan: &Plan) -> Result<(), (&Region, Error)> {
    let mut regions = plan.memory.arenas.iter().chain(plan.memory.regions.iter().flatten());
    regions.try_for_each(|region| region.buffer().map(drop).map_err(|error| (region, error)))
}

fn load(plan: &Plan, report: &mut dyn FnMut(Progress)) -> Result<()> {
    let workspace = &plan.workspace.0;
    let total = homes(plan).map(|(_, home)| home.unloaded_bytes()).sum();
    let mut progress = Progress { stage: Stage::Load, done: 0, total };
    let mut advance = |bytes| {
        progress.done += bytes;
        report(progress);
        workspace.canceller.check()
    };
    let mut refused = vec![0; workspace.members.len()];
    for (_, home) in homes(plan) {
        let (counts, mut loaded) = (home.load(&mut advance)?, lock(&workspace.loaded));
        loaded.copied += counts.copied;
        loaded.imported += counts.imported;
        refused[home.device] +=
            if let Form::Imported { .. } = home.form { counts.copied } else { 0 };
    }
    for (member, bytes) in workspace.members.iter().zip(refused).filter(|(_, bytes)| *bytes > 0) {
        tracing::warn!(
            "{} refused to import {} of weights, so they were copied",
            member.device,
            Bytes(bytes)
        );
    }
    Ok(())
}
