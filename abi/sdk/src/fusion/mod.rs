//! Finding patterns in a subgraph, and fusing them without breaking its order.

mod dataflow;
mod matcher;
mod routing;

pub use dataflow::Dataflow;
pub use matcher::Matcher;
pub use routing::{Routing, RoutingStep};

use crate::{Node, Op, Refusal, Tensor};

/// Refuses a group that a fused kernel does not fit. No user reads that refusal.
#[doc(hidden)]
pub fn require(fits: bool) -> Result<(), Refusal> {
    if fits { Ok(()) } else { Err(Refusal::NoKernel) }
}

impl Node {
    /// The input of a binary node that is not `link`. The other must be, and give the result its shape.
    #[doc(hidden)]
    pub fn other_input(&self, link: &Tensor) -> Result<&Tensor, Refusal> {
        require(self.output().ty == link.ty)?;
        match self.op()? {
            Op::Binary { a, b, .. } if a == link => Ok(b),
            Op::Binary { a, b, .. } if b == link => Ok(a),
            _ => Err(Refusal::NoKernel),
        }
    }
}

/// One or more nodes that run as one step, which may be several kernels. Nothing that the step
/// touches shares memory with anything else that it touches.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Fusion {
    /// Indices into the prepared nodes, in the order in which `compile` should get them. A node
    /// comes after those that it depends on.
    pub nodes: Vec<usize>,
    /// Comes back in [`Group::tag`](crate::Group::tag).
    pub tag: u32,
    /// What the plan calls it; may be empty.
    pub label: String,
    /// Bytes of scratch that it needs.
    pub scratch: usize,
    /// Storages that it never writes out, which then get no memory. Each must be
    /// [internal](Dataflow::is_internal) to it.
    pub elided: Vec<u32>,
    /// Bytes that it may touch past the end of any storage that is not a constant or state.
    pub padding: usize,
}

impl Fusion {
    /// A group of these nodes that needs nothing more.
    pub fn new(nodes: impl Into<Vec<usize>>, tag: u32) -> Self {
        Self { nodes: nodes.into(), tag, ..Self::default() }
    }

    /// Sets [`label`](Self::label).
    #[must_use]
    pub fn with_label(self, label: impl Into<String>) -> Self {
        Self { label: label.into(), ..self }
    }

    /// Sets [`scratch`](Self::scratch).
    #[must_use]
    pub fn with_scratch(self, scratch: usize) -> Self {
        Self { scratch, ..self }
    }

    /// Sets [`elided`](Self::elided).
    #[must_use]
    pub fn with_elided(self, elided: Vec<u32>) -> Self {
        Self { elided, ..self }
    }

    /// Sets [`padding`](Self::padding).
    #[must_use]
    pub fn with_padding(self, padding: usize) -> Self {
        Self { padding, ..self }
    }
}
