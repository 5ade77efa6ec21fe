//! A set of devices, and the memory on them that several plans share.

mod budget;
mod canceller;
mod home;
mod ledger;
mod policy;
mod slab;

use std::sync::{Arc, Mutex};

pub(crate) use budget::Budget;
pub use canceller::Canceller;
pub(crate) use home::{Form, Home, Resident, upload};
pub(crate) use ledger::Ledger;
pub(crate) use policy::Member;
pub use policy::Policy;
pub(crate) use slab::{GUARD_BYTE, Guard, Region, Slab};

use crate::error::invalid;
use crate::graph::check_fit;
use crate::run::Recorder;
use crate::{
    Array, Data, Device, Graph, Plan, Registry, Result, Span, State, TensorType, Value, lock,
};

/// Where graphs that share weights or state are planned. Clones are the same workspace.
///
/// Each constant and state gets one home, from the first plan that uses it. So plan first the graph
/// that will run most, after [reserving](Self::reserve) for the one that needs the most working
/// memory. Working memory is shared, so the sessions of a workspace run one at a time.
#[derive(Clone)]
pub struct Workspace(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    /// The best first.
    pub members: Vec<Member>,
    pub policy: Policy,
    /// The CPU that a member's self-test compares it with.
    pub referee: Option<Device>,
    pub loaded: Mutex<Loaded>,
    pub recorder: Mutex<Recorder>,
    pub ledger: Mutex<Ledger>,
    /// Held by the run that is using the working memory.
    pub turn: Mutex<()>,
    pub canceller: Canceller,
}

/// How the bytes of weights reached their devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Loaded {
    /// Copied or packed.
    pub copied: usize,
    /// Used in place, in their mapped files.
    pub imported: usize,
}

impl Workspace {
    pub(crate) fn new(registry: &Registry, policy: &Policy) -> Result<Self> {
        let mut members = policy.members(registry)?;
        if policy.guard {
            members.iter_mut().for_each(|member| member.device = member.device.as_it_is());
        }
        let referee = registry.referee(members.iter().map(|member| &member.device));
        Ok(Self::of(members, policy.clone(), referee))
    }

    /// A workspace that has no choice to make, and so needs no calibration.
    pub(crate) fn alone(device: &Device) -> Self {
        Self::of(
            vec![Member { device: device.clone(), limit: None, preferred: false }],
            Policy::default(),
            None,
        )
    }

    /// An empty workspace with this one's best device and its limit, to try whether plans fit there.
    pub(crate) fn best_device_alone(&self) -> Self {
        let Shared { members, policy, referee, .. } = &*self.0;
        Self::of(members[..1].to_vec(), policy.clone(), referee.clone())
    }

    fn of(members: Vec<Member>, policy: Policy, referee: Option<Device>) -> Self {
        Self(Arc::new(Shared {
            ledger: Mutex::new(Ledger::new(budget::budgets(&members), members.len())),
            canceller: policy.canceller.clone().unwrap_or_default(),
            members,
            policy,
            referee,
            loaded: Mutex::default(),
            recorder: Mutex::default(),
            turn: Mutex::default(),
        }))
    }

    /// The devices that plans may use, the best first.
    pub fn devices(&self) -> impl Iterator<Item = &Device> {
        self.0.members.iter().map(|member| &member.device)
    }

    /// Decides where each node runs and each tensor lives. It allocates nothing on any device.
    /// Nodes that reach neither an output nor an update of state are dropped.
    pub fn plan(&self, graph: &Graph, outputs: impl IntoIterator<Item = Value>) -> Result<Plan> {
        self.forget_lost_constants();
        let plan = Plan::new(self, graph, &outputs.into_iter().collect::<Vec<_>>());
        if self.0.policy.guard {
            self.devices().try_for_each(Device::check_answers)?;
        }
        plan
    }

    /// Keeps the working memory that this graph needs free of the weights and state that later
    /// plans place, as far as they fit without it.
    pub fn reserve(&self, graph: &Graph, outputs: impl IntoIterator<Item = Value>) -> Result<()> {
        self.forget_lost_constants();
        crate::plan::reserve(self, graph, &outputs.into_iter().collect::<Vec<_>>())
    }

    /// How the weights that are loaded so far got there.
    pub fn loaded(&self) -> Loaded {
        *lock(&self.0.loaded)
    }

    /// Under [`Policy::profile`], what has run since the last call: up to a million spans.
    pub fn take_profile(&self) -> Vec<Span> {
        lock(&self.0.recorder).take()
    }

    /// A handle with which another thread can stop loading, compiling and running here.
    pub fn canceller(&self) -> Canceller {
        self.0.canceller.clone()
    }

    /// Gives the state its initial values again, and ends any poisoning. If its device is lost, the
    /// next plan gives it a new home.
    pub fn reset(&self, state: &State) -> Result<()> {
        let _turn = lock(&self.0.turn);
        let Some(home) = self.home_of(state) else { return Ok(()) };
        if self.0.members[home.device].device.is_lost() {
            lock(&self.0.ledger).forget(|other| other.resident.identity() == state.identity());
            return Ok(());
        }
        home.reset()
    }

    /// Ends any poisoning, and keeps the values as the failed run left them. That is for a caller
    /// who knows which of them it can have touched. Says whether the state was poisoned.
    #[doc(hidden)]
    pub fn salvage(&self, state: &State) -> bool {
        let _turn = lock(&self.0.turn);
        self.home_of(state).is_some_and(|home| home.salvage())
    }

    /// Replaces the values of state that some plan uses, and ends any poisoning.
    pub fn write_state<D: Data + ?Sized>(&self, state: &State, data: &D) -> Result<()> {
        let bytes = check_fit("the state", state, data)?;
        if state.is_empty() {
            return Ok(());
        }
        let _turn = lock(&self.0.turn);
        self.loaded_home_of(state)?.overwrite(bytes)
    }

    /// The values of state that some plan uses.
    pub fn read_state(&self, state: &State) -> Result<Array> {
        let mut array = Array::zeros(TensorType::clone(state))?;
        if state.is_empty() {
            return Ok(array);
        }
        let _turn = lock(&self.0.turn);
        let home = self.loaded_home_of(state)?;
        home.check_poison()?;
        home.region.buffer()?.read(home.region.offset, array.as_bytes_mut())?;
        Ok(array)
    }

    /// A constant can be loaded again. State stays until its reset: no run may start it over unasked.
    fn forget_lost_constants(&self) {
        let lost = Vec::from_iter(self.devices().map(Device::is_lost));
        if lost.contains(&true) {
            lock(&self.0.ledger)
                .forget(|home| lost[home.device] && matches!(home.resident, Resident::Constant(_)));
        }
    }

    fn home_of(&self, state: &State) -> Option<Arc<Home>> {
        lock(&self.0.ledger).homes(state.identity()).first().cloned()
    }

    fn loaded_home_of(&self, state: &State) -> Result<Arc<Home>> {
        let home = self.home_of(state).ok_or_else(|| invalid!("no plan here uses this state"))?;
        home.load(&mut |_| Ok(()))?;
        Ok(home)
    }
}
