//! A compiled plan.

use std::sync::Arc;

use super::transfer::{Address, Transfer};
use super::{GroupInfo, Run};
use crate::error::invalid;
use crate::plan::Port;
use crate::registry::Executable;
use crate::workspace::{Form, Guard, Home, Region};
use crate::{Array, Constant, Data, Plan, Result, Value, Workspace};

pub(super) enum Action {
    Run(Executable),
    /// Starts the read of the copy at this index.
    Fetch(usize),
    Copy(Transfer),
    Stream(Constant, Region, Form),
}

pub(super) struct Input {
    pub port: Port,
    /// One for each device that reads it.
    pub targets: Vec<Address>,
    /// Whether the current run has written it.
    pub written: bool,
}

pub(super) struct Output {
    pub port: Port,
    /// `None` if it is empty.
    pub source: Option<Address>,
}

pub(super) struct Compiled {
    pub actions: Vec<Action>,
    /// Under a profile, the groups of each action.
    pub groups: Vec<Vec<Arc<GroupInfo>>>,
    /// In the order of their values.
    pub inputs: Vec<Input>,
    /// Likewise.
    pub outputs: Vec<Output>,
    /// The outputs, as they were planned.
    pub planned: Vec<Value>,
    /// Each state, and whether a run writes it.
    pub state: Vec<(Arc<Home>, bool)>,
    pub arenas: Vec<Region>,
    pub guards: Vec<Guard>,
}

/// A plan that is compiled once and replayed.
pub struct Session {
    pub(super) workspace: Workspace,
    pub(super) program: Compiled,
    pub(super) replanned: Option<Plan>,
}

impl Session {
    /// The plan that took the place of the one that was compiled, if an allocation failed.
    pub fn replanned(&self) -> Option<&Plan> {
        self.replanned.as_ref()
    }

    /// Runs once, and gives the outputs in the order in which they were planned.
    pub fn run<'a, D: Data + ?Sized + 'a, const N: usize>(
        &mut self,
        inputs: impl IntoIterator<Item = (Value, &'a D)>,
    ) -> Result<[Array; N]> {
        let planned = self.program.planned.len();
        let mismatch = || invalid!("the plan has {planned} outputs, but {N} were asked for");
        if planned != N {
            return Err(mismatch());
        }
        self.run_all(inputs)?.try_into().map_err(|_| mismatch())
    }

    /// [`run`](Self::run), for any number of outputs.
    pub fn run_all<'a, D: Data + ?Sized + 'a>(
        &mut self,
        inputs: impl IntoIterator<Item = (Value, &'a D)>,
    ) -> Result<Vec<Array>> {
        let outputs = self.program.planned.clone();
        let mut run = self.start();
        inputs.into_iter().try_for_each(|(input, data)| run.write(input, data))?;
        run.execute()?;
        let results = outputs.into_iter().map(|output| run.get(output)).collect::<Result<_>>()?;
        run.finish()?;
        Ok(results)
    }

    /// Begins a run that is driven step by step, and allocates nothing. It waits until no other
    /// [`Run`] of the workspace is alive, so a thread must drop one before it starts the next.
    pub fn start(&mut self) -> Run<'_> {
        Run::new(&self.workspace.0, &mut self.program)
    }
}

impl std::fmt::Debug for Session {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Session").finish_non_exhaustive()
    }
}
