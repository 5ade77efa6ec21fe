//! Counts the verdicts, and writes them for people or as JSON.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressFinish};
use opdock_check::{Case, Failure, Verdict};
use serde_json::{Value as Json, json};

use super::Rerun;
use crate::global::Global;
use crate::output;

/// The run so far.
pub struct Report<'a> {
    rerun: &'a Rerun,
    global: &'a Global,
    /// The numbers passed, failed and unsupported on each device.
    counts: Vec<(String, [usize; 3])>,
    failures: Vec<Json>,
}

/// One device's part of it.
pub struct Tally<'a, 'b> {
    report: &'b mut Report<'a>,
    device: &'b str,
    passed: usize,
    /// How many cases failed in each group, and how many were declined for each reason.
    failed: BTreeMap<&'static str, usize>,
    unsupported: BTreeMap<String, usize>,
    bar: ProgressBar,
    groups: BTreeMap<&'static str, Progress>,
}

/// How far a group of cases is.
#[derive(Default)]
struct Progress {
    cases: usize,
    done: usize,
    /// Summed over the workers.
    time: Duration,
}

pub fn list(cases: &[Case], as_json: bool) -> Result<()> {
    if as_json {
        let entry = |case: &Case| json!({ "case": case.id(), "graph": case.to_string() });
        return Ok(output::json(&json!({ "cases": Vec::from_iter(cases.iter().map(entry)) }))?);
    }
    Ok(cases.iter().try_for_each(|case| output::line(format_args!("{}: {case}", case.id())))?)
}

impl<'a> Report<'a> {
    pub fn new(rerun: &'a Rerun, global: &'a Global) -> Self {
        Self { rerun, global, counts: Vec::new(), failures: Vec::new() }
    }

    pub fn start<'b>(&'b mut self, device: &'b str, cases: &[Case]) -> Tally<'a, 'b> {
        let bar = ProgressBar::new(cases.len() as u64).with_finish(ProgressFinish::AndClear);
        let mut groups = BTreeMap::<_, Progress>::new();
        cases.iter().for_each(|case| groups.entry(case.group).or_default().cases += 1);
        Tally {
            report: self,
            device,
            passed: 0,
            failed: BTreeMap::new(),
            unsupported: BTreeMap::new(),
            bar,
            groups,
        }
    }

    /// Fails if a case did.
    pub fn finish(self) -> Result<()> {
        let [passed, failed, unsupported] =
            [0, 1, 2].map(|kind| self.counts.iter().map(|(_, counts)| counts[kind]).sum::<usize>());
        if self.global.json {
            let device = |(id, [passed, failed, unsupported]): &(String, [usize; 3])| json!({ "id": id, "passed": passed, "failed": failed, "unsupported": unsupported });
            output::even_unread(output::json(&json!({
                "passed": passed,
                "failed": failed,
                "unsupported": unsupported,
                "failures": self.failures,
                "devices": Vec::from_iter(self.counts.iter().map(device)),
            })))?;
        }
        ensure!(failed == 0, "{failed} of {} cases failed", passed + failed);
        Ok(())
    }
}

impl Tally<'_, '_> {
    pub fn add(&mut self, case: &Case, verdict: Verdict, time: Duration) -> io::Result<()> {
        self.bar.inc(1);
        match verdict {
            Verdict::Passed => self.passed += 1,
            Verdict::Unsupported(reason) => *self.unsupported.entry(reason).or_default() += 1,
            Verdict::Failed(failure) => {
                *self.failed.entry(case.group).or_default() += 1;
                output::even_unread(self.add_failure(case, failure))?;
            }
        }
        let group = self.groups.entry(case.group).or_default();
        (group.done, group.time) = (group.done + 1, group.time + time);
        if self.report.global.verbose > 0 && group.done == group.cases {
            let (name, failed) = (case.group, self.failed.get(case.group).unwrap_or(&0));
            let (device, cases, seconds) = (self.device, group.cases, group.time.as_secs_f64());
            let line = format!("{device} {name}: {cases} cases, {failed} failed, {seconds:.1} s");
            self.bar.suspend(|| output::note(line));
        }
        Ok(())
    }

    fn add_failure(&mut self, case: &Case, Failure { op, error, .. }: Failure) -> io::Result<()> {
        let (device, id, graph) = (self.device, case.id(), case.to_string());
        let command = self.report.rerun.line(device, &id);
        if self.report.global.json {
            let failure = json!({ "device": device, "op": op, "case": id, "error": error, "graph": graph, "command": command });
            self.report.failures.push(failure);
            return Ok(());
        }
        let lines = [
            format!("FAILED {device} {id}: {error}"),
            format!("  {graph}"),
            format!("  {command}"),
        ];
        self.bar.suspend(|| lines.iter().try_for_each(output::line))
    }

    pub fn finish(self) -> io::Result<()> {
        let Self { report, device, passed, failed: groups, unsupported: reasons, bar, .. } = self;
        drop(bar);
        let (failed, unsupported) = (groups.values().sum(), reasons.values().sum());
        if passed + failed == 0 {
            output::note(format_args!("warning: {device} took no case, so nothing was tested"));
        }
        report.counts.push((device.to_owned(), [passed, failed, unsupported]));
        if report.global.json {
            return Ok(());
        }
        output::line(format_args!(
            "{device}: {passed} passed, {failed} failed, {unsupported} unsupported"
        ))?;
        groups.iter().try_for_each(|(group, count)| {
            output::line(format_args!("{count:7} failed in {group}"))
        })?;
        let mut shown = reasons.iter().filter(|_| report.global.verbose > 0);
        shown.try_for_each(|(reason, count)| {
            output::line(format_args!("{count:7} unsupported, {reason}"))
        })
    }
}
