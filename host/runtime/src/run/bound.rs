//! Sessions whose inputs and outputs are the application's own memory.

use std::sync::Arc;

use opdock_sdk::Usage;

use super::Session;
use crate::error::invalid;
use crate::graph::check_fit;
use crate::plan::schedule::Kind;
use crate::registry::HostPages;
use crate::registry::platform::page_size;
use crate::workspace::{Region, Slab};
use crate::{DType, Element, Plan, Result, Value};

/// The application's memory for a plan's inputs and outputs.
///
/// A device uses it in place if it can import the host's memory, and the slice starts and ends at
/// the device's [alignment](crate::BufferInfo::alignment). Otherwise each run copies it.
///
/// ```no_run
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

struct Binding<'a> {
    value: Value,
    dtype: Option<DType>,
    bytes: &'a mut [u8],
    is_input: bool,
    /// Whether every device that touches it uses it in place.
    in_place: bool,
}

impl crate::Data for Binding<'_> {
    fn dtype(&self) -> Option<DType> {
        self.dtype
    }

    fn as_bytes(&self) -> &[u8] {
        self.bytes
    }
}

impl<'a> Bindings<'a> {
    /// No memory yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives an input or an output its memory, which must be exactly its size.
    pub fn bind<T: Element>(mut self, value: Value, memory: &'a mut [T]) -> Self {
        self.0.retain(|binding| binding.value != value);
        self.0.push(Binding {
            value,
            dtype: T::DTYPE,
            bytes: bytemuck::cast_slice_mut(memory),
            is_input: false,
            in_place: false,
        });
        self
    }

    /// [`Plan::compile`], over this memory. Every input that the plan reads must be bound.
    pub fn compile(mut self, plan: &Plan) -> Result<BoundSession<'a>> {
        let session = super::compile(plan, &mut self, &mut |_| ())?;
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
            let bytes = std::ptr::from_mut(binding.bytes);
            binding.in_place = true;
            for id in locals {
                let local = schedule.local(id);
                let device = &plan.workspace.0.members[local.device].device;
                let alignment = device.info().buffers.alignment;
                // Kernels may rewrite the padding after a tensor, so there must be none.
                let is_whole = local.bytes == bytes.len()
                    && local.bytes > 0
                    && local.padding == 0
                    && (bytes.addr() | bytes.len()).is_multiple_of(alignment);
                let is_free = matches!(local.kind, Kind::Input | Kind::Working)
                    && local.shared.is_none()
                    && !taken.contains(&id);
                let terms = device
                    .useful_import()
                    .filter(|_| is_whole && is_free && alignment <= page_size());
                let region = terms.map(|terms| {
                    let (pages, offset) =
                        HostPages::around(bytes, terms.alignment.max(alignment), false, None);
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

/// A session over the application's memory. No work is in progress between its calls, so even
/// forgetting it is safe.
pub struct BoundSession<'a> {
    session: Session,
    bindings: Bindings<'a>,
}

impl BoundSession<'_> {
    /// Computes the bound outputs from the bound inputs.
    pub fn run(&mut self) -> Result<()> {
        let mut run = self.session.start();
        for binding in self.bindings.0.iter().filter(|binding| binding.is_input) {
            run.write(binding.value, binding)?;
        }
        run.execute()?;
        run.finish()?;
        let mut outputs = self.bindings.0.iter_mut().filter(|binding| !binding.is_input);
        outputs.try_for_each(|binding| run.deliver(binding.value, binding.bytes))
    }

    /// The memory that was bound to this value, to read or to change.
    pub fn get_mut<T: Element>(&mut self, value: Value) -> Result<&mut [T]> {
        let binding = self.bindings.0.iter_mut().find(|binding| binding.value == value);
        let binding = binding.ok_or_else(|| invalid!("that value is not bound"))?;
        let is_same = T::DTYPE.is_none() || T::DTYPE == binding.dtype;
        bytemuck::try_cast_slice_mut(binding.bytes)
            .ok()
            .filter(|_| is_same)
            .ok_or_else(|| invalid!("that value was bound with another type"))
    }

    /// Whether the devices use this value's memory in place, so that runs copy none of it.
    pub fn is_in_place(&self, value: Value) -> bool {
        self.bindings.0.iter().any(|binding| binding.value == value && binding.in_place)
    }
}
