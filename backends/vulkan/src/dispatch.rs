//! What a kernel is: dispatches of shaders, with their parameters and the memory that they touch.
//!
//! These are plain values, so that choosing a kernel needs no device. The shaders' side of the
//! convention is shaders/vulkan/include/common.glsl.

use std::ops::Range;

pub use opdock_sdk::require;
use opdock_sdk::{BufferId, Node, Refusal, Tensor};
use opdock_shaders::Shader;

use crate::driver::pipeline::Program;
use crate::{ALIGNMENT, pack};

/// A node's kernel, or why there is none.
pub type Selection = Result<Kernel, Refusal>;

/// The dispatches that compute a node or a fused group. They take effect in order; barriers follow
/// from what each reads and writes.
#[derive(Default)]
pub struct Kernel {
    pub dispatches: Vec<Dispatch>,
    pub scratch_bytes: usize,
}

impl Kernel {
    /// Reserves aligned memory, with undefined contents, for this kernel alone.
    pub fn scratch(&mut self, bytes: usize) -> Span {
        let start = self.scratch_bytes;
        self.scratch_bytes += bytes.next_multiple_of(ALIGNMENT);
        Span { memory: Memory::Scratch, bytes: start..start + bytes }
    }

    pub fn push(&mut self, dispatch: Dispatch) {
        self.dispatches.push(dispatch);
    }

    /// Refuses a kernel with a count that does not fit its shader's 32 bits.
    pub fn checked(self) -> Selection {
        if self.dispatches.iter().any(|dispatch| dispatch.overflows) {
            return Err(Refusal::because("an extent or a stride is past the shader's 32 bits"));
        }
        Ok(self)
    }

    /// The first time that any dispatch reads or writes this storage.
    pub fn first_access(&self, storage: u32) -> Option<&Access> {
        let mut accesses = self.dispatches.iter().flat_map(|dispatch| &dispatch.accesses);
        accesses.find(|access| matches!(access.span.memory, Memory::Tensor { storage: s, .. } if s == storage))
    }
}

impl From<Dispatch> for Kernel {
    fn from(dispatch: Dispatch) -> Self {
        Self { dispatches: vec![dispatch], scratch_bytes: 0 }
    }
}

impl FromIterator<Dispatch> for Kernel {
    fn from_iter<I: IntoIterator<Item = Dispatch>>(dispatches: I) -> Self {
        Self { dispatches: dispatches.into_iter().collect(), scratch_bytes: 0 }
    }
}

/// What the offsets of a [`Span`] count from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    Tensor {
        buffer: BufferId,
        storage: u32,
    },
    /// The kernel's scratch.
    Scratch,
    /// See [`Dispatch::counters`].
    Counters,
}

/// A run of bytes on the device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    pub memory: Memory,
    pub bytes: Range<usize>,
}

impl From<&Tensor> for Span {
    fn from(tensor: &Tensor) -> Self {
        let bytes = match tensor.layout {
            pack::BANDS => tensor.offset..tensor.offset + pack::packed_bytes(tensor),
            _ => tensor.byte_range(),
        };
        Self { memory: Memory::Tensor { buffer: tensor.buffer, storage: tensor.storage }, bytes }
    }
}

impl From<&Span> for Span {
    fn from(span: &Span) -> Self {
        span.clone()
    }
}

/// A parameter that is the address of a span.
#[derive(Clone)]
pub struct Access {
    pub span: Span,
    pub writes: bool,
    /// Where in [`Dispatch::params`] the address goes.
    pub word: usize,
}

/// One run of a shader. The methods from [`read`](Self::read) on append its parameters, each at
/// its natural alignment.
#[derive(Clone)]
pub struct Dispatch {
    pub program: Program,
    pub groups: usize,
    pub params: Vec<u32>,
    pub accesses: Vec<Access>,
    /// Arithmetic operations, where they are many more than the bytes touched.
    pub operations: usize,
    /// The node that a bad index is reported for, if not the group's first.
    pub blamed: Option<String>,
    overflows: bool,
}

impl Dispatch {
    /// The workgroup size unless [`threads`](Self::threads) sets another. Every device has it.
    pub const THREADS: usize = 128;

    /// Runs `groups` workgroups; none is fine.
    pub fn new(shader: &'static Shader, groups: usize) -> Self {
        Self {
            program: Program { shader, threads: Self::THREADS as u32, constants: Vec::new() },
            groups,
            params: Vec::new(),
            accesses: Vec::new(),
            operations: 0,
            blamed: None,
            overflows: u32::try_from(groups).is_err(),
        }
    }

    /// Sets the workgroup size: a multiple of the subgroup size, at most `Caps::max_threads`.
    pub fn threads(mut self, threads: usize) -> Self {
        self.program.threads = threads as u32;
        self
    }

    /// Appends specialisation constants. Each new combination costs a compilation.
    pub fn constants(mut self, values: impl IntoIterator<Item = u32>) -> Self {
        self.program.constants.extend(values);
        self
    }

    /// Says how much arithmetic it does, so that a submission's time can be bounded.
    pub fn operations(self, operations: usize) -> Self {
        Self { operations, ..self }
    }

    /// Names the node whose indices it checks.
    pub fn blames(self, node: &Node) -> Self {
        Self { blamed: Some(node.to_string()), ..self }
    }

    /// The address of a tensor or of scratch that the shader only reads.
    pub fn read(self, span: impl Into<Span>) -> Self {
        self.address(span.into(), false)
    }

    /// As [`read`](Self::read), or the address 0.
    pub fn read_optional(self, span: Option<impl Into<Span>>) -> Self {
        match span {
            Some(span) => self.read(span),
            None => self.size(0),
        }
    }

    /// The address of a tensor or of scratch that the shader writes, and may read.
    pub fn write(self, span: impl Into<Span>) -> Self {
        self.address(span.into(), true)
    }

    /// As [`write`](Self::write), or the address 0.
    pub fn write_optional(self, span: Option<impl Into<Span>>) -> Self {
        match span {
            Some(span) => self.write(span),
            None => self.size(0),
        }
    }

    /// The address of `count` words that are this dispatch's own. They are zero at first, and the
    /// shader must leave them so.
    pub fn counters(self, count: usize) -> Self {
        self.write(Span { memory: Memory::Counters, bytes: 0..4 * count })
    }

    /// A `uint`. The node is refused if the value does not fit.
    pub fn uint(mut self, value: usize) -> Self {
        self.overflows |= u32::try_from(value).is_err();
        self.params.push(value as u32);
        self
    }

    pub fn uints(self, values: impl IntoIterator<Item = usize>) -> Self {
        values.into_iter().fold(self, Self::uint)
    }

    /// A `uint64_t`.
    pub fn size(mut self, value: usize) -> Self {
        self.params.resize(self.params.len().next_multiple_of(2), 0);
        self.params.extend([value as u32, (value >> 32) as u32]);
        self
    }

    pub fn sizes(self, values: impl IntoIterator<Item = usize>) -> Self {
        values.into_iter().fold(self, Self::size)
    }

    pub fn float(mut self, value: f32) -> Self {
        self.params.push(value.to_bits());
        self
    }

    fn address(mut self, span: Span, writes: bool) -> Self {
        self = self.size(0);
        self.accesses.push(Access { span, writes, word: self.params.len() - 2 });
        self
    }
}
