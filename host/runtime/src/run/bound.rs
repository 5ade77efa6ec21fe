//! Sessions whose inputs and outputs are the application's own memory.

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::Arc;

use opdock_sdk::{Node, Usage};

use super::{Progress, Run, Session};
use crate::error::invalid;
use crate::graph::check_fit;
use crate::plan::schedule::{Kind, Split};
use crate::platform::page_size;
use crate::registry::HostPages;
use crate::workspace::{Region, Slab};
use crate::{DType, Device, Element, Plan, Result, Support, Value};

/// The application's memory for a plan's inputs and outputs.
///
/// A device uses it in place if it can import the host's memory, and the slice starts and ends at
/// the device's [alignment](crate::BufferInfo::alignment). Otherwise each run copies it.
///
/// ```
/// # fn example(plan: &opdock::Plan, x: opdock::Value, y: opdock::Value) -> opdock::Result<()> {
/// let (mut frame, mut result) = (vec![0f32; 1024], vec![0f32; 1024]);
/// let bindings = opdock::Bindings::new().bind(x, &mut frame).bind(y, &mut result);
/// let mut session = bindings.compile(plan)?;
/// session.get_mut::<f32>(x)?.fill(1.0);
/// session.run()?;
/// println!("{}", session.get_mut::<f32>(y)?[0]);
/// # Ok(()) }
/// ```
///
/// The compiler keeps the memory alive and untouched for as long as the session may use it:
///
/// ```compile_fail,E0505
/// # fn example(plan: &opdock::Plan, x: opdock::Value) -> opdock::Result<()> {
/// let mut frame = vec![0f32; 1024];
/// let mut session = opdock::Bindings::new().bind(x, &mut frame).compile(plan)?;
/// drop(frame);
/// session.run()
/// # }
/// ```
#[derive(Default)]
#[must_use]
pub struct Bindings<'a>(Vec<Binding<'a>>);

/// Memory that no Rust reference owns, such as an array of another language.
#[derive(Clone, Copy, Debug)]
pub struct RawMemory {
    /// The tensor's bytes.
    pub bytes: NonNull<[u8]>,
    /// Whether they may be written. An output's must be.
    pub is_writable: bool,
    /// How many bytes after them serve nothing else, and so can pad an output.
    pub spare: usize,
}

struct Binding<'a> {
    value: Value,
    dtype: Option<DType>,
    memory: RawMemory,
    borrow: PhantomData<&'a mut [u8]>,
    is_raw: bool,
    is_input: bool,
    /// Whether every device that touches it uses it in place.
    in_place: bool,
}

// SAFETY: a binding stands for a `&mut [u8]`, or for memory that `bind_raw` was promised.
unsafe impl Send for Binding<'_> {}
// SAFETY: as above.
unsafe impl Sync for Binding<'_> {}

impl Binding<'_> {
    fn as_bytes_mut(&mut self) -> Result<&mut [u8]> {
        if !self.memory.is_writable {
            return Err(invalid!("that value's memory is read-only"));
        }
        // SAFETY: the bytes are writable, and are this binding's alone while it is borrowed.
        Ok(unsafe { self.memory.bytes.as_mut() })
    }
}

impl crate::Data for Binding<'_> {
    fn dtype(&self) -> Option<DType> {
        self.dtype
    }

    fn as_bytes(&self) -> &[u8] {
        // SAFETY: the bytes are live, and no one changes them while the binding is borrowed.
        unsafe { self.memory.bytes.as_ref() }
    }
}

impl<'a> Bindings<'a> {
    /// No memory yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives an input or an output its memory, which must be exactly its size.
    pub fn bind<T: Element>(self, value: Value, memory: &'a mut [T]) -> Self {
        let bytes = NonNull::from_mut(bytemuck::cast_slice_mut(memory));
        self.with(value, T::DTYPE, RawMemory { bytes, is_writable: true, spare: 0 }, false)
    }

    /// As [`bind`](Self::bind). An input may then start and end anywhere and still be used in place,
    /// if the device takes it there: kernels read up to the device's alignment around it.
    ///
    /// # Safety
    /// The memory is as it says, and outlives the session. During a call on these bindings or their
    /// session, nothing else writes it or, for an output, reads it. An output overlaps no other
    /// binding and no constant.
    pub unsafe fn bind_raw(self, value: Value, memory: RawMemory) -> Self {
        self.with(value, None, memory, true)
    }

    fn with(mut self, value: Value, dtype: Option<DType>, memory: RawMemory, is_raw: bool) -> Self {
        self.0.retain(|binding| binding.value != value);
        self.0.push(Binding {
            value,
            dtype,
            memory,
            borrow: PhantomData,
            is_raw,
            is_input: false,
            in_place: false,
        });
        self
    }

    /// [`Plan::compile`], over this memory. [`BoundSession::run`] needs every input to be bound.
    pub fn compile(self, plan: &Plan) -> Result<BoundSession<'a>> {
        self.compile_with(plan, |_| ())
    }

    /// [`compile`](Self::compile), with the reports of [`Plan::compile_with`].
    pub fn compile_with(
        mut self,
        plan: &Plan,
        mut report: impl FnMut(Progress),
    ) -> Result<BoundSession<'a>> {
        let session = super::compile(plan, &mut self, &mut report)?;
        Ok(BoundSession { session, bindings: self })
    }

    /// Puts the memory in place of the plan's own, wherever a device imports it.
    pub(super) fn import_into(
        &mut self,
        plan: &Plan,
        regions: &mut [Option<Region>],
    ) -> Result<()> {
        let schedule = &plan.schedule;
        let mut taken = Vec::new();
        for binding in &mut self.0 {
            let input =
                schedule.inputs.iter().find(|(port, _)| port.value == binding.value).cloned();
            binding.is_input = input.is_some();
            let output = schedule.outputs.iter().find(|port| port.value == binding.value);
            let (port, locals) = input
                .or_else(|| output.map(|port| (port.clone(), vec![port.tensor.storage])))
                .ok_or_else(|| {
                    invalid!("a bound value is neither an input nor an output of this plan")
                })?;
            check_fit(format_args!("{:?}", port.name), &port.tensor, binding)?;
            let RawMemory { bytes, is_writable, spare } = binding.memory;
            if !binding.is_input && !is_writable {
                return Err(invalid!("the output {:?} cannot go in read-only memory", port.name));
            }
            let bytes = bytes.as_ptr();
            binding.in_place = true;
            for id in locals {
                let local = schedule.local(id);
                let device = &plan.workspace.0.members[local.device].device;
                let alignment = device.info().buffers.alignment;
                let lead = bytes.addr() % alignment;
                let is_placed = || match port.tensor.dtype {
                    dtype if binding.is_raw && binding.is_input => {
                        (lead == 0 || !dtype.is_block() && lead.is_multiple_of(dtype.block_bytes()))
                            && schedule.splits().all(|split| only_reads(device, split, id, lead))
                    }
                    // Kernels may rewrite the padding after a tensor, so it must be spare.
                    _ => {
                        lead == 0 && bytes.len().next_multiple_of(alignment) - bytes.len() <= spare
                    }
                };
                let is_whole = local.bytes == bytes.len()
                    && local.bytes > 0
                    && local.padding == 0
                    && is_placed();
                let is_free = matches!(local.kind, Kind::Input | Kind::Working)
                    && local.shared.is_none()
                    && !taken.contains(&id);
                let terms = device
                    .useful_import()
                    .filter(|terms| is_writable || terms.file_mappings)
                    .filter(|_| is_whole && is_free && alignment <= page_size());
                let region = terms.map(|terms| {
                    let (pages, offset) = HostPages::around(
                        bytes,
                        terms.alignment.max(alignment),
                        !is_writable,
                        None,
                    );
                    Region::new(
                        &Arc::new(Slab::importing(device, Usage::Work, pages)),
                        offset..offset + bytes.len(),
                    )
                });
                match region.filter(|region| {
                    region.buffer().is_ok_and(|buffer| buffer.imported_at().is_some())
                }) {
                    Some(region) => regions[id as usize] = Some(region),
                    None => binding.in_place = false,
                }
                taken.push(id);
            }
        }
        Ok(())
    }
}

/// Whether the split leaves a storage as it is, and runs as planned if that starts `lead` bytes
/// past the device's alignment.
fn only_reads(device: &Device, split: &Split, storage: u32, lead: usize) -> bool {
    let reads = |node: &Node| node.inputs.iter().flatten().any(|input| input.storage == storage);
    if split.nodes.iter().flat_map(|node| &node.outputs).any(|output| output.storage == storage) {
        return false;
    }
    if lead == 0 || !split.nodes.iter().any(reads) {
        return true;
    }
    let mut nodes = split.nodes.clone();
    let inputs = nodes.iter_mut().flat_map(|node| node.inputs.iter_mut().flatten());
    inputs.filter(|input| input.storage == storage).for_each(|input| input.offset += lead);
    let planned = split.groups.iter().map(|(fusion, _)| fusion);
    nodes.iter().filter(|node| reads(node)).all(|node| matches!(device.ask(node), Support::Yes(_)))
        && device.prepare(&nodes).is_ok_and(|fusions| fusions.iter().eq(planned))
}

/// A session over the application's memory. No work is in progress between its calls, so even
/// forgetting it is safe.
pub struct BoundSession<'a> {
    session: Session,
    bindings: Bindings<'a>,
}

impl BoundSession<'_> {
    /// Computes the bound outputs from the bound inputs.
    pub fn run(&mut self) -> Result<()> {
        self.run_with(|_| Ok(()), |_| ())
    }

    /// As [`run`](Self::run), where `write` gives the inputs that are not bound, and `read` takes
    /// such outputs.
    pub fn run_with<T>(
        &mut self,
        write: impl FnOnce(&mut Run) -> Result<()>,
        read: impl FnOnce(&mut Run) -> T,
    ) -> Result<T> {
        let mut run = self.session.start();
        write(&mut run)?;
        for binding in self.bindings.0.iter().filter(|binding| binding.is_input) {
            run.write(binding.value, binding)?;
        }
        run.execute()?;
        run.finish()?;
        let mut outputs = self.bindings.0.iter_mut().filter(|binding| !binding.is_input);
        outputs.try_for_each(|binding| run.deliver(binding.value, binding.as_bytes_mut()?))?;
        Ok(read(&mut run))
    }

    /// The memory that was bound to this value, to read or to change.
    pub fn get_mut<T: Element>(&mut self, value: Value) -> Result<&mut [T]> {
        let binding = self.bindings.0.iter_mut().find(|binding| binding.value == value);
        let binding = binding.ok_or_else(|| invalid!("that value is not bound"))?;
        let is_same = T::DTYPE.is_none() || T::DTYPE == binding.dtype;
        bytemuck::try_cast_slice_mut(binding.as_bytes_mut()?)
            .ok()
            .filter(|_| is_same)
            .ok_or_else(|| invalid!("that value was bound with another type"))
    }

    /// Whether the devices use this value's memory in place, so that runs copy none of it.
    pub fn is_in_place(&self, value: Value) -> bool {
        self.bindings.0.iter().any(|binding| binding.value == value && binding.in_place)
    }
}
