//! A plan as plain data, for people and for programs.

use opdock_sdk::Precision;

/// A device's predicted time for a node.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Estimate {
    /// The device's id.
    pub device: String,
    /// For the node alone, or for its lowered form where the device refused it.
    pub seconds: f64,
}

/// Where one node runs, and why.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct PlannedNode {
    /// Its name.
    pub name: String,
    /// Its op.
    pub op: String,
    /// The device's id.
    pub device: String,
    /// One line that includes the refusals.
    pub reason: String,
    /// The ids of the devices that could not take it, each with its reason.
    pub refusals: Vec<(String, String)>,
    /// Its predicted time. `None` where no device was calibrated, because there was no choice to
    /// make; [`Policy::explain`](crate::Policy::explain) forces that.
    pub seconds: Option<f64>,
    /// What the other devices would have taken.
    pub alternatives: Vec<Estimate>,
    /// How exactly the device computes it.
    pub precision: Precision,
    /// The index in [`Graph::nodes`](crate::Graph::nodes) of the node that it is, serves, or is a
    /// part of.
    pub source: usize,
    /// Whether the planner added it: a `cont` or `cast` for an input, or part of a lowered op.
    pub inserted: bool,
    /// The op that it is a part of, if that was lowered.
    pub lowered_from: Option<String>,
    /// Its group's place in the running order; fused nodes share one. `None` for a node that needs
    /// no kernel: a view, or one with empty results.
    pub group: Option<usize>,
    /// What the plugin calls its group; may be empty.
    pub fusion: String,
    /// The names of the tensors that it reads; a view goes by the name of what it views.
    pub inputs: Vec<String>,
    /// The names of the tensors that it writes; an update goes by the name of what it updates.
    pub outputs: Vec<String>,
}

/// A tensor that moves to a device in each run.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct PlannedCopy {
    /// Its name.
    pub tensor: String,
    /// The id of the device that has it; `host` for a weight that is streamed.
    pub from: String,
    /// The id of the device that needs it.
    pub to: String,
    /// Its size.
    pub bytes: usize,
    /// The name of the node that needs it; `None` for state that returns to its home.
    pub reader: Option<String>,
    /// Its predicted time.
    pub seconds: Option<f64>,
    /// Whether both devices use the same memory of the host, so that no bytes move.
    pub shared: bool,
}

/// What a plan uses on one device, in bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUse {
    /// The device's id.
    pub device: String,
    /// Constants, as the device stores them.
    pub weights: usize,
    /// The part of `weights` that is used in place in its file; loading copies the rest.
    pub imported: usize,
    /// State.
    pub state: usize,
    /// Inputs, outputs, intermediates and scratch.
    pub working: usize,
    /// The part of `working` that intermediates and scratch share.
    pub arena: usize,
    /// The most of `arena` that is in use at once.
    pub peak_live: usize,
}

impl MemoryUse {
    /// All of it.
    pub fn total(&self) -> usize {
        self.weights + self.state + self.working
    }
}
