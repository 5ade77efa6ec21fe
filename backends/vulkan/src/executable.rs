//! A subgraph as command buffers that are recorded once and replayed.

use std::ops::Range;
use std::sync::Arc;

use opdock_sdk::{Buffers, Cancel, Error, Group, ProfileMode, Result, Timing};

use crate::dispatch::{Dispatch, Kernel, Memory};
use crate::driver::commands::{Commands, Recorder, Timestamps, Uniforms};
use crate::driver::gpu::Gpu;
use crate::driver::memory::{Buffer, Home};
use crate::driver::pipeline::Pipelines;
use crate::driver::queue::Queue;
use crate::profile::Profile;
use crate::schedule::{Footprint, stages};

/// The most operations, for each of the device's cores, in one submission. A slow core does them
/// in half a second, and watchdogs allow two.
const OPERATIONS_PER_CORE: usize = 16 << 30;
/// Moving a byte takes about as long as this many operations.
const OPERATIONS_PER_BYTE: usize = 16;

/// A dispatch whose addresses are known.
struct Bound {
    dispatch: Dispatch,
    /// The index of its group in the subgraph.
    group: usize,
    /// What it stores in the error word: an index into `Executable::culprits`, plus one.
    culprit: u32,
    /// Where its parameters lie in the control buffer, unless they are pushed.
    uniforms_at: usize,
}

/// Some of the workgroups of a dispatch.
struct Launch<'a> {
    bound: &'a Bound,
    groups: Range<usize>,
    /// The stage that ends with it.
    ends_stage: Option<usize>,
}

pub struct Executable {
    submissions: Vec<Commands>,
    /// What they were recorded from, for profiled runs.
    dispatches: Vec<Bound>,
    footprints: Vec<Footprint>,
    /// Zero, or the culprit of a bad index.
    error_word: Buffer,
    culprits: Vec<String>,
    profile: Option<Profile>,
    /// The parameter blocks and the counters.
    _control: Buffer,
    uniforms: Uniforms,
}

/// The bytes of the control buffer that a dispatch needs: its parameters, then its counters.
fn control_bytes(dispatch: &Dispatch) -> (usize, usize) {
    let params = if dispatch.program.shader.pushed { 0 } else { 4 * dispatch.params.len() };
    let counters = dispatch.accesses.iter().find(|access| access.span.memory == Memory::Counters);
    let counters = counters.map_or(0, |access| access.span.bytes.end);
    (params, (params + counters).next_multiple_of(Uniforms::ALIGNMENT))
}

/// Writes the addresses into the dispatch's parameters.
fn bind(dispatch: &mut Dispatch, base: impl Fn(Memory) -> u64) -> Footprint {
    let mut footprint = Footprint::default();
    for access in &dispatch.accesses {
        let start = base(access.span.memory) + access.span.bytes.start as u64;
        dispatch.params[access.word..][..2].copy_from_slice(&[start as u32, (start >> 32) as u32]);
        let list = if access.writes { &mut footprint.writes } else { &mut footprint.reads };
        list.push(start..start + access.span.bytes.len() as u64);
    }
    footprint
}

/// Cuts the stages into submissions of bounded time, and dispatches into launches within the
/// device's limit on workgroups.
fn launches<'a>(gpu: &Gpu, stages: &[Vec<&'a Bound>]) -> Vec<Vec<Launch<'a>>> {
    let budget = OPERATIONS_PER_CORE * gpu.adapter.caps.cores;
    let most_groups = gpu.adapter.properties.limits.max_compute_work_group_count[0] as usize;
    let (mut submissions, mut current, mut spent) = (Vec::new(), Vec::<Launch>::new(), 0);
    for (index, stage) in stages.iter().enumerate() {
        for &bound in stage {
            let Dispatch { groups, operations, ref accesses, .. } = bound.dispatch;
            let bytes: usize = accesses.iter().map(|access| access.span.bytes.len()).sum();
            let cost = if operations > 0 { operations } else { bytes * OPERATIONS_PER_BYTE };
            let group_cost = cost.div_ceil(groups).max(1);
            let step = (budget / group_cost).clamp(1, most_groups);
            for first in (0..groups).step_by(step) {
                if spent >= budget {
                    submissions.push(std::mem::take(&mut current));
                    spent = 0;
                }
                let groups = first..groups.min(first + step);
                spent += groups.len() * group_cost;
                current.push(Launch { bound, groups, ends_stage: None });
            }
        }
        current.last_mut().into_iter().for_each(|last| last.ends_stage = Some(index));
    }
    submissions.push(current);
    submissions
}

impl Executable {
    /// Records `kernels`, whose pipelines have been made.
    pub fn new(
        gpu: &Arc<Gpu>,
        queue: &mut Queue,
        pipelines: &Pipelines,
        kernels: Vec<(&Group, Kernel)>,
        buffers: &Buffers<Buffer>,
        profiled: bool,
    ) -> Result<Self> {
        let dispatches = kernels.into_iter().enumerate().flat_map(|(index, (group, kernel))| {
            kernel.dispatches.into_iter().map(move |d| ((index, group), d))
        });
        let dispatches: Vec<_> = dispatches.filter(|(_, dispatch)| dispatch.groups > 0).collect();
        let control_len: usize =
            dispatches.iter().map(|(_, dispatch)| control_bytes(dispatch).1).sum();
        let control = Buffer::new(gpu, control_len + Uniforms::BLOCK_BYTES, Home::Window)?;
        let mut image = vec![0u8; control.len];

        // An empty tensor has no buffer, but gets an address that can be read: lavapipe makes a load
        // that is the same for all invocations even where none reaches it.
        let address = |id| buffers.get(id).map_or(control.address(), |buffer| buffer.address());
        let (mut bound, mut footprints, mut culprits, mut at) =
            (Vec::new(), Vec::new(), Vec::new(), 0);
        for ((index, group), mut dispatch) in dispatches {
            let (params_bytes, all_bytes) = control_bytes(&dispatch);
            footprints.push(bind(&mut dispatch, |memory| match memory {
                Memory::Tensor { buffer, .. } => address(buffer),
                Memory::Scratch => address(group.scratch.buffer) + group.scratch.offset as u64,
                Memory::Counters => control.address() + (at + params_bytes) as u64,
            }));
            image[at..][..params_bytes]
                .copy_from_slice(&bytemuck::cast_slice(&dispatch.params)[..params_bytes]);
            culprits.push(dispatch.blamed.take().unwrap_or_else(|| group.nodes[0].to_string()));
            bound.push(Bound {
                dispatch,
                group: index,
                culprit: culprits.len() as u32,
                uniforms_at: at,
            });
            at += all_bytes;
        }
        queue.write(&control, 0, &image)?;

        let stages = stages(&footprints);
        let steps = stages.iter().map(|stage| stage.iter().map(|&index| &bound[index].dispatch));
        let mut executable = Self {
            submissions: Vec::new(),
            error_word: queue.allocate(4, Home::Host)?,
            culprits,
            profile: profiled.then(|| Profile::new(gpu, steps)).transpose()?,
            uniforms: Uniforms::new(gpu, pipelines, &control)?,
            _control: control,
            dispatches: bound,
            footprints,
        };
        let timestamps = executable.profile.as_ref().map(|profile| &profile.timestamps);
        executable.submissions = executable.record_stages(gpu, pipelines, &stages, timestamps)?;
        Ok(executable)
    }

    /// With `timestamps`, it notes the time before the first stage and after each.
    fn record_stages(
        &self,
        gpu: &Arc<Gpu>,
        pipelines: &Pipelines,
        stages: &[Vec<usize>],
        timestamps: Option<&Timestamps>,
    ) -> Result<Vec<Commands>> {
        let members =
            |stage: &Vec<usize>| stage.iter().map(|&index| &self.dispatches[index]).collect();
        let mut submissions = Vec::new();
        for launches in launches(gpu, &Vec::from_iter(stages.iter().map(members))) {
            let mut commands = Commands::new(gpu)?;
            commands.record(|recorder| {
                if let Some(timestamps) = timestamps.filter(|_| submissions.is_empty()) {
                    recorder.timestamp(timestamps, 0);
                }
                self.record(recorder, pipelines, &launches, timestamps);
            })?;
            submissions.push(commands);
        }
        Ok(submissions)
    }

    fn record(
        &self,
        recorder: &mut Recorder,
        pipelines: &Pipelines,
        launches: &[Launch],
        timestamps: Option<&Timestamps>,
    ) {
        let error_word = self.error_word.address();
        for (index, launch) in launches.iter().enumerate() {
            let Bound { dispatch, culprit, uniforms_at, .. } = launch.bound;
            let mut pushed = launch_fields(error_word, *culprit, launch.groups.start);
            if dispatch.program.shader.pushed {
                pushed.extend(&dispatch.params);
            } else {
                recorder.bind_uniforms(pipelines, &self.uniforms, *uniforms_at);
            }
            recorder.dispatch(pipelines, &dispatch.program, &pushed, launch.groups.len() as u32);
            let Some(stage) = launch.ends_stage else { continue };
            if index + 1 < launches.len() {
                recorder.barrier();
            }
            if let Some(timestamps) = timestamps {
                recorder.timestamp(timestamps, stage + 1);
            }
        }
    }

    /// Submits the work. At most two submissions are ever queued, so that it can be cancelled.
    pub fn run(&mut self, queue: &mut Queue, cancel: Cancel) -> Result<()> {
        for index in 0..self.submissions.len() {
            if let Some(earlier) = index.checked_sub(2) {
                self.submissions[earlier].wait()?;
            }
            if let Err(cancelled) = cancel.check() {
                queue.write(&self.error_word, 0, &[0; 4])?;
                return Err(cancelled);
            }
            // SAFETY: the host keeps the buffers and the device alive for as long as the
            // executable, which owns the rest. Shaders stay inside the spans that kernels declare.
            let submitted = unsafe { self.submissions[index].submit() };
            if submitted.is_err() {
                // No `wait` follows a failed run. The write lets earlier submissions end.
                let _ = queue.write(&self.error_word, 0, &[0; 4]);
                return submitted;
            }
        }
        Ok(())
    }

    /// Blocks until the run has ended, and reports its bad index.
    pub fn wait(&mut self, queue: &mut Queue) -> Result<()> {
        let mut word = [0; 4];
        queue.read(&self.error_word, 0, &mut word)?;
        if let Some(profile) = &mut self.profile {
            profile.add_run()?;
        }
        let Some(culprit) = u32::from_le_bytes(word).checked_sub(1) else { return Ok(()) };
        queue.write(&self.error_word, 0, &[0; 4])?;
        Err(Error::bad_index(&self.culprits[culprit as usize]))
    }

    /// Stages that each hold the work of one group.
    fn serial_stages(&self) -> Vec<Vec<usize>> {
        let (mut all, mut first) = (Vec::new(), 0);
        for group in self.dispatches.chunk_by(|a, b| a.group == b.group) {
            let own = stages(&self.footprints[first..][..group.len()]);
            all.extend(own.iter().map(|stage| stage.iter().map(|index| first + index).collect()));
            first += group.len();
        }
        all
    }

    /// Runs once, recorded anew with timestamps. Where a stage's groups are not consecutive, it gives
    /// several timings that have the same start.
    pub fn timings(
        &mut self,
        gpu: &Arc<Gpu>,
        queue: &mut Queue,
        pipelines: &Pipelines,
        mode: ProfileMode,
    ) -> Result<Vec<Timing>> {
        let stages = match mode {
            ProfileMode::Overlapped => stages(&self.footprints),
            _ => self.serial_stages(),
        };
        let timestamps = Timestamps::new(gpu, stages.len() + 1)?;
        let timed = self.record_stages(gpu, pipelines, &stages, Some(&timestamps))?;
        let usual = (std::mem::replace(&mut self.submissions, timed), self.profile.take());
        let ran = self.run(queue, Cancel::never()).and_then(|()| self.wait(queue));
        (self.submissions, self.profile) = usual;
        ran?;

        let (mut timings, mut start) = (Vec::new(), 0.0);
        for (stage, seconds) in stages.iter().zip(timestamps.intervals()?) {
            let groups = Vec::from_iter(stage.iter().map(|&index| self.dispatches[index].group));
            for run in groups.chunk_by(|earlier, later| later - earlier <= 1) {
                timings.push(Timing { groups: run[0]..run[run.len() - 1] + 1, start, seconds });
            }
            start += seconds;
        }
        Ok(timings)
    }
}

/// The push constants that every shader starts with: LAUNCH_FIELDS in common.glsl.
pub fn launch_fields(error_word: u64, culprit: u32, first_group: usize) -> Vec<u32> {
    vec![error_word as u32, (error_word >> 32) as u32, culprit, first_group as u32]
}
