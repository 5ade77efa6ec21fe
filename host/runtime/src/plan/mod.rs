//! The planner. Its passes, each in its own file, run in this order:
//!
//! `flatten` → `place` → `split` → `pack` → `prepare` → `memory` → `commit`
//!
//! `fit` repeats those from `place` to `memory` until every budget is kept.

mod arena;
mod commit;
mod fit;
mod flatten;
mod memory;
mod pack;
mod place;
mod prepare;
mod program;
mod report;
pub(crate) mod schedule;
mod split;
mod views;

use std::fmt;

pub(crate) use program::Port;
pub use report::{MemoryUse, PlannedCopy, PlannedNode};

use crate::{Bytes, Graph, Progress, Result, Session, Value, Workspace, lock};

/// Where each node of a graph runs and each tensor lives. It displays as a table.
pub struct Plan {
    pub(crate) workspace: Workspace,
    pub(crate) schedule: schedule::Schedule,
    pub(crate) memory: commit::Memory,
    report: report::Report,
}

impl Plan {
    pub(crate) fn new(workspace: &Workspace, graph: &Graph, outputs: &[Value]) -> Result<Self> {
        let shared = &*workspace.0;
        let program = flatten::flatten(graph, outputs)?;
        let mut ledger = lock(&shared.ledger);
        let mut draft = fit::fit(graph, &program, shared, &ledger)?;
        let memory = commit::commit(
            &mut draft.schedule,
            &draft.layout,
            &shared.members,
            &mut ledger,
            shared.guard,
        );
        let report = report::Report::new(graph, &draft, &memory, &shared.members);
        Ok(Self { workspace: workspace.clone(), schedule: draft.schedule, memory, report })
    }

    /// Each node that the outputs and the state need, in the graph's order.
    pub fn nodes(&self) -> &[PlannedNode] {
        &self.report.nodes
    }

    /// The copies between devices, in running order.
    pub fn copies(&self) -> &[PlannedCopy] {
        &self.report.copies
    }

    /// The memory on each device that has any.
    pub fn memory(&self) -> &[MemoryUse] {
        &self.report.memory
    }

    /// Allocates the memory, loads the weights that are not loaded yet, and has each device compile
    /// its splits.
    pub fn compile(&self) -> Result<Session> {
        self.compile_with(|_| ())
    }

    /// [`compile`](Self::compile), reporting as the weights load.
    pub fn compile_with(&self, mut report: impl FnMut(Progress)) -> Result<Session> {
        crate::run::compile(self, &mut report)
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = |field: fn(&PlannedNode) -> &String| {
            self.nodes().iter().map(|node| field(node).chars().count()).max().unwrap_or(0).min(60)
        };
        let (names, ops, devices) =
            (width(|node| &node.name), width(|node| &node.op), width(|node| &node.device));
        for PlannedNode { name, op, device, reason, .. } in self.nodes() {
            let (name, reason) =
                (name.escape_debug().to_string(), reason.replace(char::is_control, " "));
            writeln!(f, "{name:names$}  {op:ops$}  {device:devices$}  {reason}")?;
        }
        for PlannedCopy { tensor, from, to, bytes } in self.copies() {
            writeln!(f, "copy {} from {from} to {to}: {}", tensor.escape_debug(), Bytes(*bytes))?;
        }
        self.memory()
            .iter()
            .try_for_each(|used| writeln!(f, "{} holds {}", used.device, Bytes(used.total())))
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
