//! One turn on a workspace's memory: write the inputs, execute, read the outputs.

use std::sync::MutexGuard;
use std::time::Instant;

use super::session::{Action, Compiled, Output};
use crate::error::invalid;
use crate::graph::check_fit;
use crate::workspace::{GUARD_BYTE, Guard, Shared, upload};
use crate::{Array, Data, Device, Element, ProfileMode, Result, Value, lock};

/// A session's turn on its workspace. Inputs stay in place until it is dropped, so it may execute
/// many times.
pub struct Run<'a> {
    workspace: &'a Shared,
    program: &'a mut Compiled,
    /// Whether the outputs hold results, or will once the devices are done.
    executed: bool,
    /// Whether the arenas must be filled with guard bytes before their first use.
    must_fill: bool,
    _turn: MutexGuard<'a, ()>,
}

impl<'a> Run<'a> {
    pub(super) fn new(workspace: &'a Shared, program: &'a mut Compiled) -> Self {
        program.inputs.iter_mut().for_each(|input| input.written = false);
        Self {
            workspace,
            program,
            executed: false,
            must_fill: workspace.policy.guard,
            _turn: lock(&workspace.turn),
        }
    }

    /// Gives an input its values.
    pub fn write<D: Data + ?Sized>(&mut self, input: Value, data: &D) -> Result<()> {
        self.fill_arenas()?;
        let inputs = &mut self.program.inputs;
        let index = inputs.binary_search_by_key(&input, |input| input.port.value);
        let input = &mut inputs
            [index.map_err(|_| invalid!("that value is not an input of this plan's graph"))?];
        let bytes =
            check_fit(format_args!("the input {:?}", input.port.name), &input.port.tensor, data)?;
        input.written = false;
        input
            .targets
            .iter()
            .filter(|target| !target.is(bytes))
            .try_for_each(|target| target.buffer.write(target.offset, bytes))?;
        input.written = true;
        Ok(())
    }

    /// Starts the work. It may return before the devices are done; [`read`](Self::read) and
    /// [`finish`](Self::finish) wait for them, and report what went wrong there.
    pub fn execute(&mut self) -> Result<()> {
        self.finish()?;
        self.executed = false;
        self.workspace.canceller.check()?;
        if let Some(input) =
            self.program.inputs.iter().find(|input| !input.written && !input.targets.is_empty())
        {
            return Err(invalid!("the input {:?} has not been given", input.port.name));
        }
        self.program.state.iter().try_for_each(|(home, _)| home.check_poison())?;
        self.fill_arenas()?;
        let mut actions = 0..self.program.actions.len();
        let outcome = match self.workspace.policy.profile {
            None => actions.try_for_each(|index| self.act(index)),
            Some(mode) => {
                lock(&self.workspace.recorder).begin_run();
                actions.try_for_each(|index| self.act_timed(index, mode))
            }
        };
        self.executed = true;
        self.judge(outcome)
    }

    /// Copies an output into `out`, which must be exactly its size.
    pub fn read<T: Element>(&mut self, output: Value, out: &mut [T]) -> Result<()> {
        let Output { port, source } = self.output(output)?;
        check_fit(format_args!("the output {:?}", port.name), &port.tensor, out)?;
        if !self.executed {
            return Err(invalid!("the output {:?} has not been computed", port.name));
        }
        let bytes = bytemuck::cast_slice_mut(out);
        let outcome =
            source.as_ref().map_or(Ok(()), |source| source.buffer.read(source.offset, bytes));
        self.finish().and(outcome)
    }

    /// An output, in a new array.
    pub fn get(&mut self, output: Value) -> Result<Array> {
        let mut array = Array::zeros(self.output(output)?.port.tensor.ty.clone())?;
        self.read(output, array.as_bytes_mut())?;
        Ok(array)
    }

    /// Waits until the devices are done.
    pub fn finish(&mut self) -> Result<()> {
        let outcome = wait(&mut self.program.actions, None);
        self.judge(outcome)
    }

    /// Under [`Policy::guard`](crate::Policy::guard), fails if a kernel wrote outside its tensors.
    pub fn check_guards(&mut self) -> Result<()> {
        self.finish()?;
        self.fill_arenas()?;
        self.program.guards.iter().try_for_each(Guard::check)
    }

    /// [`read`](Self::read) as raw bytes, which costs nothing where `out` is the output's own memory.
    pub(super) fn deliver(&mut self, output: Value, out: &mut [u8]) -> Result<()> {
        let is_there = self.output(output)?.source.as_ref().is_some_and(|source| source.is(out));
        if is_there { Ok(()) } else { self.read(output, out) }
    }

    fn output(&self, value: Value) -> Result<&Output> {
        let outputs = &self.program.outputs;
        let index = outputs.binary_search_by_key(&value, |output| output.port.value);
        Ok(&outputs[index.map_err(|_| invalid!("that value is not an output of this plan"))?])
    }

    fn fill_arenas(&mut self) -> Result<()> {
        if std::mem::take(&mut self.must_fill) {
            self.program.arenas.iter().try_for_each(|arena| arena.fill(GUARD_BYTE))?;
        }
        Ok(())
    }

    fn act(&mut self, index: usize) -> Result<()> {
        let (earlier, rest) = self.program.actions.split_at_mut(index);
        match &mut rest[0] {
            Action::Run(executable) => executable.start(self.workspace.canceller.flag()),
            Action::Stream(constant, region, form) => upload(constant, region, *form, |_| Ok(())),
            Action::Copy(transfer) => {
                transfer.awaits().map_or(Ok(()), |device| wait(earlier, Some(device)))?;
                // SAFETY: this run holds the workspace's turn, and has just waited for its own work.
                unsafe { transfer.copy() }
            }
            &mut Action::Fetch(copy) => match &mut rest[copy - index] {
                Action::Copy(transfer) => transfer.fetch(),
                _ => Ok(()),
            },
        }
    }

    fn act_timed(&mut self, index: usize, mode: ProfileMode) -> Result<()> {
        let start = Instant::now();
        let timings = match &mut self.program.actions[index] {
            Action::Run(executable) => executable.profile(mode, self.workspace.canceller.flag())?,
            _ => self.act(index).map(|()| Vec::new())?,
        };
        lock(&self.workspace.recorder).record(&self.program.groups[index], start, &timings);
        Ok(())
    }

    /// After a failure, lets the devices come to rest and poisons the state that the run writes.
    fn judge(&mut self, outcome: Result<()>) -> Result<()> {
        if outcome.is_err() {
            self.executed = false;
            // The first error is the cause; later ones follow from it.
            let _ = wait(&mut self.program.actions, None);
            for action in &mut self.program.actions {
                if let Action::Copy(transfer) = action {
                    transfer.abandon();
                }
            }
            self.program
                .state
                .iter()
                .filter(|(_, written)| *written)
                .for_each(|(home, _)| home.poison());
        }
        outcome
    }
}

impl Drop for Run<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.finish() {
            tracing::warn!("a run that no one waited for failed: {error}");
        }
    }
}

/// Waits for every started executable, on one device or on all, and gives the first error.
fn wait(actions: &mut [Action], device: Option<&Device>) -> Result<()> {
    let mut outcome = Ok(());
    for action in actions {
        if let Action::Run(executable) = action
            && device.is_none_or(|device| executable.device() == device)
        {
            outcome = outcome.and(executable.wait());
        }
    }
    outcome
}
