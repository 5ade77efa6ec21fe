//! One turn on a workspace's memory: write the inputs, execute, read the outputs.

use std::sync::MutexGuard;

use super::session::{Action, Compiled, Output};
use crate::error::invalid;
use crate::graph::check_fit;
use crate::workspace::{GUARD_BYTE, Guard, Shared};
use crate::{Array, Data, Device, Element, Result, Value, lock};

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
            must_fill: workspace.guard,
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
        check_fit(format_args!("the input {:?}", input.port.name), &input.port.tensor, data)?;
        input.written = false;
        input
            .targets
            .iter()
            .try_for_each(|target| target.buffer.write(target.offset, data.as_bytes()))?;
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
        let outcome = (0..self.program.actions.len()).try_for_each(|index| self.act(index));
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

    fn output(&self, value: Value) -> Result<&Output> {
        let output = self.program.outputs.iter().find(|output| output.port.value == value);
        output.ok_or_else(|| invalid!("that value is not an output of this plan"))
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
            Action::Copy(transfer) => {
                for side in [&transfer.from, &transfer.to]
                    .into_iter()
                    .filter(|side| transfer.is_direct(side))
                {
                    wait(earlier, Some(side.buffer.device()))?;
                }
                // SAFETY: this run holds the workspace's turn, and has just waited for its own work.
                unsafe { transfer.copy() }
            }
        }
    }

    /// After a failure, lets the devices come to rest and poisons the state that the run writes.
    fn judge(&mut self, outcome: Result<()>) -> Result<()> {
        if outcome.is_err() {
            self.executed = false;
            // The first error is the cause; later ones follow from it.
            let _ = wait(&mut self.program.actions, None);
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
