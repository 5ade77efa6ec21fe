//! Collects the steps that kernels add, and gives them their memory.

use opdock_sdk::{Buffers, Tensor, TensorType};

use crate::buffer::Buffer;
use crate::kernels::Kernel;
use crate::pool::{Ahead, Body, Step};
use crate::scratch::Scratch;
use crate::simd::{Level, Simd, WithSimd};
use crate::view::{Address, View};

/// What kernels are chosen for.
#[derive(Clone, Copy)]
pub struct Target {
    pub level: Level,
    /// It may decide how work is cut into tasks, but never a result's value.
    pub threads: usize,
}

/// The steps of one node or fused group.
pub struct Program<'a> {
    pub target: Target,
    /// `None` in a trial, which only asks whether there is a kernel and what it needs. Steps
    /// that hold a trial's views are never run.
    memory: Option<(&'a Buffers<Buffer>, Address)>,
    pub steps: Vec<Step>,
    /// Bytes that the [temporaries](Self::temporary) take.
    pub shared_scratch: usize,
    /// Bytes that each thread needs.
    pub thread_scratch: usize,
}

impl<'a> Program<'a> {
    /// A program with no memory.
    pub fn trial(target: Target) -> Self {
        Self { target, memory: None, steps: Vec::new(), shared_scratch: 0, thread_scratch: 0 }
    }

    /// A program that can run.
    ///
    /// # Safety
    /// `scratch` has the room that a trial of the same nodes took. It, and the buffers that hold
    /// the nodes' tensors, outlive the steps.
    pub unsafe fn bound(target: Target, buffers: &'a Buffers<Buffer>, scratch: Address) -> Self {
        Self { memory: Some((buffers, scratch)), ..Self::trial(target) }
    }

    /// Where a tensor starts.
    pub fn address(&self, tensor: &Tensor) -> Address {
        let buffer = self.memory.and_then(|(buffers, _)| buffers.get(tensor.buffer));
        buffer.map_or(Address(std::ptr::null_mut()), |buffer| buffer.at(tensor.offset))
    }

    /// A plain tensor, for a kernel to keep.
    pub fn view(&self, tensor: &Tensor) -> View {
        assert_eq!(tensor.layout, 0, "a packed tensor has no strides");
        // SAFETY: the host gives tensors that lie in their buffers, and a trial never runs.
        unsafe { View::new(self.address(tensor), tensor.ty.clone(), tensor.strides.clone()) }
    }

    /// A dense tensor through which one of these steps passes values to a later one.
    pub fn temporary(&mut self, ty: TensorType) -> View {
        let base = self.memory.map_or(std::ptr::null_mut(), |(_, scratch)| scratch.0);
        let (address, strides) =
            (Address(base.wrapping_add(self.shared_scratch)), ty.dense_strides());
        self.shared_scratch += Scratch::bytes::<u8>(ty.bytes());
        // SAFETY: the promise made to `bound`; a trial never runs.
        unsafe { View::new(address, ty, strides) }
    }

    /// Adds a step.
    pub fn push<K: Kernel>(&mut self, kernel: K) {
        self.thread_scratch = self.thread_scratch.max(kernel.scratch());
        let tasks = kernel.tasks();
        let threads = if self.memory.is_some() { self.target.threads } else { 0 };
        let ahead = Ahead::of_shares(tasks, threads, |task| kernel.constants(task));
        self.steps.push(Step { tasks, ahead, body: self.target.level.dispatch(Compile(kernel)) });
    }
}

struct Compile<K>(K);

impl<K: Kernel> WithSimd for Compile<K> {
    type Output = Box<Body>;
    const MULTIPLIES_BYTES: bool = K::MULTIPLIES_BYTES;

    fn with<S: Simd>(self, s: S) -> Box<Body> {
        Box::new(move |tasks, scratch| {
            s.vectorize(
                #[inline(always)]
                || self.0.run(s, tasks, scratch),
            )
        })
    }
}
