//! Compiles a plan, runs it on C's memory, and gives C its state.

use std::ffi::c_void;
use std::sync::{Arc, Mutex};

use opdock::Data;

use crate::arguments::{array, bytes_mut, check_array};
use crate::error::{Error, Result, Status, guard};
use crate::graph::ValueId;
use crate::handle::{Const, Mut, New, handle, unless_busy};
use crate::plan::{Plan, Ports};
use crate::workspace::Workspace;

pub struct Session {
    inner: Mutex<opdock::Session>,
    workspace: Workspace,
    ports: Arc<Ports>,
}

handle!(Session, "opdock_session", opdock_session_free(session));

#[repr(C)]
struct Input {
    value: ValueId,
    data: *const c_void,
    size: usize,
}

#[repr(C)]
struct Output {
    value: ValueId,
    data: *mut c_void,
    size: usize,
}

impl Session {
    /// # Safety
    /// Each `data` is null or has `size` bytes, which no other thread uses meanwhile.
    unsafe fn run(&self, inputs: &[Input], outputs: &[Output]) -> Result<()> {
        // A run may change state, so it must not start if its results cannot be delivered.
        for output in outputs {
            self.ports.output(output.value)?.sized(output.size)?;
            check_array(output.data.cast::<u8>(), output.size, "data")?;
        }
        let mut session = unless_busy(self.inner.try_lock(), "session")?;
        let mut run = session.start();
        for input in inputs {
            let value = *self.ports.input(input.value)?.sized(input.size)?;
            // SAFETY: the caller's promise. No output is borrowed yet, so the two may overlap.
            run.write(value, unsafe { array(input.data.cast::<u8>(), input.size, "data") }?)?;
        }
        run.execute()?;
        for output in outputs {
            // SAFETY: the caller's promise; one is borrowed at a time.
            let bytes = unsafe { bytes_mut(output.data.cast(), output.size, "data") }?;
            run.read(self.ports.output(output.value)?.target, bytes)?;
        }
        Ok(run.finish()?)
    }
}

#[unsafe(no_mangle)]
extern "C" fn opdock_plan_compile(
    plan: Const<Plan>,
    out: New<Session>,
    error: New<Error>,
) -> Status {
    let compile = || {
        let plan = plan.get("plan")?;
        let (workspace, ports) = (plan.workspace.clone(), plan.ports.clone());
        workspace.monitor.check()?;
        let report = |progress| workspace.monitor.prepared(progress);
        let inner = workspace.enter(|_| Ok(plan.inner.compile_with(report)?))?;
        Ok(Session { inner: Mutex::new(inner), workspace, ports })
    };
    guard(error, || out.make(compile))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn opdock_session_run(
    session: Mut<Session>,
    inputs: *const Input,
    input_count: usize,
    outputs: *const Output,
    output_count: usize,
    error: New<Error>,
) -> Status {
    guard(error, || {
        let session = session.get("session")?;
        // SAFETY: C gives as many as it counts, each with as many bytes as it says.
        session.workspace.enter(|_| unsafe {
            let inputs = array(inputs, input_count, "inputs")?;
            session.run(inputs, array(outputs, output_count, "outputs")?)
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn opdock_session_read_state(
    session: Const<Session>,
    state: ValueId,
    data: *mut c_void,
    size: usize,
    error: New<Error>,
) -> Status {
    guard(error, || {
        let session = session.get("session")?;
        let state = session.ports.state(state)?.sized(size)?;
        // SAFETY: C gives `size` bytes.
        let bytes = unsafe { bytes_mut(data.cast(), size, "data") }?;
        let values = session.workspace.enter(|workspace| Ok(workspace.read_state(state)?))?;
        bytes.copy_from_slice(values.as_bytes());
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn opdock_session_write_state(
    session: Const<Session>,
    state: ValueId,
    data: *const c_void,
    size: usize,
    error: New<Error>,
) -> Status {
    guard(error, || {
        let session = session.get("session")?;
        let state = session.ports.state(state)?.sized(size)?;
        // SAFETY: C gives `size` bytes.
        let bytes = unsafe { array(data.cast::<u8>(), size, "data") }?;
        session.workspace.enter(|workspace| Ok(workspace.write_state(state, bytes)?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn opdock_session_reset_state(
    session: Const<Session>,
    state: ValueId,
    error: New<Error>,
) -> Status {
    guard(error, || {
        let session = session.get("session")?;
        let state = &session.ports.state(state)?.target;
        session.workspace.enter(|workspace| Ok(workspace.reset(state)?))
    })
}
