//! The planner. Its passes, each in its own file or folder, run in this order:
//!
//! `flatten` → `place` (with `lower`) → `order` → `split` → `pack` → `prepare` → `share` → `memory`
//! → `commit` → `explain`
//!
//! `fit` repeats those from `place` to `memory` until every budget is kept.

mod arena;
mod commit;
mod empty;
mod explain;
mod fit;
mod flatten;
mod lower;
mod memory;
mod order;
mod pack;
mod place;
mod prepare;
mod program;
mod report;
pub(crate) mod schedule;
mod share;
mod split;
mod tighten;
mod views;

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};

use explain::Narrator;
use fit::Fitter;
pub(crate) use program::Port;
use program::Program;
pub use report::{Estimate, MemoryUse, PlannedCopy, PlannedNode};

use crate::self_test::Trust;
use crate::{Bindings, Bytes, Graph, Progress, Result, Session, Value, Workspace, lock};

/// Where each node of a graph runs and each tensor lives. It displays as a table.
pub struct Plan {
    pub(crate) workspace: Workspace,
    pub(crate) schedule: schedule::Schedule,
    pub(crate) memory: commit::Memory,
    pub(crate) explanation: explain::Explanation,
    placed: place::Placed,
    /// Put into words when first asked for: a plan that is only run needs none.
    nodes: OnceLock<Vec<PlannedNode>>,
    /// Kept for planning again.
    program: Arc<Mutex<Program>>,
}

impl Plan {
    pub(crate) fn new(workspace: &Workspace, graph: &Graph, outputs: &[Value]) -> Result<Self> {
        Self::of(workspace, Mutex::new(flatten::flatten(graph, outputs)?).into())
    }

    /// The same graph, planned for the memory that there is now.
    pub(crate) fn again(&self) -> Result<Self> {
        Self::of(&self.workspace, self.program.clone())
    }

    fn of(workspace: &Workspace, kept: Arc<Mutex<Program>>) -> Result<Self> {
        let shared = &*workspace.0;
        let (mut ledger, mut program) = (lock(&shared.ledger), lock(&kept));
        let mut draft = loop {
            let trust = Trust::of(shared);
            let draft = Fitter::new(shared, &mut program, &ledger)?.fit()?;
            if trust.holds_for(draft.schedule.locals.iter().map(|local| local.device)) {
                break draft;
            }
        };
        let memory =
            commit::commit(&mut draft.schedule, &draft.layout, &shared.members, &mut ledger)?;
        let explanation = explain::explain(&draft, &memory, &shared.members);
        drop(program);
        Ok(Self {
            workspace: workspace.clone(),
            schedule: draft.schedule,
            memory,
            explanation,
            placed: draft.placed,
            nodes: OnceLock::new(),
            program: kept,
        })
    }

    /// Each node that the outputs and the state need, in the graph's order.
    pub fn nodes(&self) -> &[PlannedNode] {
        self.nodes.get_or_init(|| {
            let narrator = Narrator::new(&self.placed, &self.schedule, &self.workspace.0.members);
            narrator.nodes(&lock(&self.program))
        })
    }

    /// The copies between devices, in running order.
    pub fn copies(&self) -> &[PlannedCopy] {
        &self.explanation.copies
    }

    /// The memory on each device that has any.
    pub fn memory(&self) -> &[MemoryUse] {
        &self.explanation.memory
    }

    /// The predicted time of a run, if [the nodes have theirs](PlannedNode::seconds): nodes,
    /// launches, copies, inputs and outputs, one after another.
    pub fn seconds(&self) -> Option<f64> {
        self.explanation.seconds
    }

    /// Allocates the memory, loads the weights that are not loaded yet, and has each device compile
    /// its splits. If a device gives less memory than it promised, the graph is planned again.
    pub fn compile(&self) -> Result<Session> {
        self.compile_with(|_| ())
    }

    /// [`compile`](Self::compile), reporting as the weights load.
    pub fn compile_with(&self, mut report: impl FnMut(Progress)) -> Result<Session> {
        crate::run::compile(self, &mut Bindings::new(), &mut report)
    }
}

/// See [`Workspace::reserve`].
pub(crate) fn reserve(workspace: &Workspace, graph: &Graph, outputs: &[Value]) -> Result<()> {
    let shared = &*workspace.0;
    if shared.members.len() == 1 {
        return Ok(());
    }
    let (mut program, mut ledger) = (flatten::flatten(graph, outputs)?, lock(&shared.ledger));
    let mut fitter = Fitter::new(shared, &mut program, &ledger)?;
    // Other homes would change what it needs, so it gets the more of two placements, and some slack.
    let (fitted, boundless) = (fitter.fit()?, fitter.boundless(false)?);
    let wanted = |device: usize| {
        let unhindered = boundless.as_ref().map_or(0, |draft| draft.layout.working(device));
        let bytes = fitted.layout.working(device).max(unhindered.min(fitter.left_on(device) / 2));
        ledger.reserved[device].max(bytes + bytes / 8)
    };
    ledger.reserved = (0..shared.members.len()).map(wanted).collect();
    Ok(())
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
        for PlannedCopy { tensor, from, to, bytes, .. } in self.copies() {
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
