//! Placement as numbers: items that read and write data, and what each choice costs.
//!
//! A run's predicted time is the sum of: each node's time on its device; a launch for each split;
//! each input's upload to each device that reads it; one copy of each tensor to each other device
//! that reads it; each streamed weight's upload; and each output's download.

use opdock_sdk::DeviceKind;
use smallvec::SmallVec;

use crate::Link;
use crate::plan::program::{Content, Program};
use crate::workspace::{Ledger, Member, Resident};

/// A constant up to this size gets a second home rather than being streamed.
const SMALL_CONSTANT: usize = 64 << 10;

/// Where a storage's values are before the run.
pub enum Holding {
    Computed,
    Input,
    /// With the devices that it lives on already.
    Constant(Vec<usize>),
    State(Vec<usize>),
}

impl Holding {
    pub fn is_resident(&self) -> bool {
        matches!(self, Self::Constant(_) | Self::State(_))
    }

    pub fn homes(&self) -> &[usize] {
        match self {
            Self::Constant(homes) | Self::State(homes) => homes,
            _ => &[],
        }
    }
}

/// A storage.
pub struct Datum {
    pub bytes: usize,
    pub holding: Holding,
    pub is_output: bool,
}

/// A device that a task may run on.
#[derive(Clone, Copy)]
pub struct Candidate {
    pub device: usize,
    pub seconds: f64,
    /// The most bytes that may be streamed or borrowed for it there.
    pub spare: usize,
}

pub type Candidates = SmallVec<[Candidate; 2]>;

/// A task. Its storages are distinct and not empty.
pub struct Item {
    pub reads: SmallVec<[usize; 2]>,
    pub writes: SmallVec<[usize; 2]>,
    pub candidates: Candidates,
}

pub struct Problem {
    pub items: Vec<Item>,
    pub data: Vec<Datum>,
}

impl Problem {
    /// With no candidates yet.
    pub fn new(program: &Program, ledger: &Ledger) -> Self {
        let homes = |resident: &Resident| {
            ledger.homes(resident.identity()).iter().map(|home| home.device).collect()
        };
        let data = program.storages.all.iter().map(|storage| {
            let holding = match &storage.content {
                Content::Computed => Holding::Computed,
                Content::Input => Holding::Input,
                Content::Resident(state @ Resident::State(_)) => Holding::State(homes(state)),
                Content::Resident(constant) => Holding::Constant(homes(constant)),
            };
            Datum { bytes: storage.bytes, holding, is_output: false }
        });
        let mut data: Vec<_> = data.collect();
        program.outputs.iter().for_each(|port| data[port.tensor.storage as usize].is_output = true);
        let distinct = |tensors: &mut dyn Iterator<Item = &opdock_sdk::Tensor>| {
            let mut ids: SmallVec<_> = tensors
                .map(|tensor| tensor.storage as usize)
                .filter(|&id| data[id].bytes > 0)
                .collect();
            ids.sort_unstable();
            ids.dedup();
            ids
        };
        let items = program.tasks.iter().map(|task| Item {
            reads: distinct(&mut task.node.inputs.iter().flatten()),
            writes: distinct(&mut task.node.outputs.iter()),
            candidates: Candidates::new(),
        });
        Self { items: items.collect(), data }
    }

    /// The bytes of an item's tensors that are neither constants nor state.
    pub fn working(&self, item: &Item) -> usize {
        let own = item.reads.iter().chain(item.writes.iter().filter(|id| !item.reads.contains(id)));
        own.map(|&id| &self.data[id])
            .filter(|datum| !datum.holding.is_resident())
            .map(|datum| datum.bytes)
            .sum()
    }
}

/// Whether a constant that lives elsewhere gets a second home on this device. If not, it is
/// streamed there in each run.
pub fn duplicates(is_cpu: bool, bytes: usize) -> bool {
    is_cpu || bytes <= SMALL_CONSTANT
}

/// A device's costs, apart from its nodes'.
pub struct Tariff {
    pub is_cpu: bool,
    pub launch: f64,
    pub upload: Link,
    pub download: Link,
    /// To each device.
    pub links: Vec<Link>,
}

impl Tariff {
    /// For each device. One that is not `used` is not calibrated, and its figures mean nothing.
    pub fn all(members: &[Member], used: &[bool]) -> Vec<Self> {
        let stand_in = used.iter().position(|&used| used).unwrap_or(0);
        let device = |index: usize| &members[if used[index] { index } else { stand_in }].device;
        let tariff = |from: usize| {
            let calibration = device(from).calibration();
            Self {
                is_cpu: members[from].is(DeviceKind::Cpu),
                launch: calibration.run_seconds,
                upload: calibration.upload,
                download: calibration.download,
                links: (0..members.len())
                    .map(|to| Link::between(device(from), device(to)))
                    .collect(),
            }
        };
        (0..members.len()).map(tariff).collect()
    }
}
