//! Some drivers compute garbage without an error. So before a plan first puts work on a device, a few
//! of its kernels are compared with the processor's. One that is wrong loses a tier, or its place.

mod probes;

use std::fmt;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use self::probes::{Outcome, Probes};
use crate::workspace::Shared;
use crate::{Device, Result};

/// The time that the test before a first use may take, unless it finds a fault.
pub(crate) const FIRST_USE: Duration = Duration::from_secs(2);

/// What came of a device's self-test.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SelfTest {
    /// What went wrong with the device as it is; `None` if nothing did.
    pub fault: Option<String>,
    /// The features without which it is right. It is opened with these options `off`.
    pub tiers_off: Vec<String>,
    /// The kernels that were compared and agreed.
    pub kernels: usize,
    /// The kernels that there was no time for.
    pub cut_off: usize,
    /// How long the test took, every tier included.
    pub seconds: f64,
}

impl SelfTest {
    /// Whether plans may use the device.
    pub fn is_usable(&self) -> bool {
        self.fault.is_none() || !self.tiers_off.is_empty()
    }

    /// Tests a device that has all its tiers, past the kernels that have `passed`, and remembers the
    /// verdict. A lack of memory gives none, and a failure that may be the machine's mood, such as a
    /// lost device, is not remembered.
    pub(crate) fn run(
        device: &Device,
        referee: &Device,
        passed: usize,
        limit: Option<Duration>,
    ) -> Result<Self> {
        let started = Instant::now();
        let probes = Probes::new(device, referee)?;
        let (mut verdict, mut is_lasting) = (Self::default(), true);
        match probes.try_on(device, passed, limit.map(|limit| started + limit))? {
            Outcome::Right { kernels } => {
                (verdict.kernels, verdict.cut_off) = (kernels, probes.len() - kernels)
            }
            Outcome::Wrong(fault) => verdict.fault = Some(fault),
            Outcome::Failed(fault) => (verdict.fault, is_lasting) = (Some(fault), false),
        }
        for tiers_off in retreats(&device.tiers()).into_iter().filter(|_| verdict.fault.is_some()) {
            if let Outcome::Right { kernels } =
                probes.try_on(&device.without(&tiers_off), 0, None)?
            {
                (verdict.tiers_off, verdict.kernels, is_lasting) = (tiers_off, kernels, true);
                break;
            }
        }
        verdict.seconds = started.elapsed().as_secs_f64();
        if is_lasting {
            device.remember(&verdict);
        }
        Ok(verdict)
    }
}

impl fmt::Display for SelfTest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.fault, &self.tiers_off[..]) {
            (None, _) if self.kernels == 0 => f.write_str("no kernel could be compared"),
            (None, _) if self.cut_off > 0 => {
                let all = self.kernels + self.cut_off;
                write!(f, "passed as far as there was time, {} of {all} kernels", self.kernels)
            }
            (None, _) => write!(f, "passed: {} kernels agree with the CPU's", self.kernels),
            (Some(fault), []) => write!(f, "failed, so the device is not used: {fault}"),
            (Some(fault), off) => write!(f, "passed only without {}: {fault}", off.join(" and ")),
        }
    }
}

/// The sets of tiers to switch off, in the order to try them: from the last tier back, each alone
/// and then with all that follow it.
fn retreats(tiers: &[String]) -> Vec<Vec<String>> {
    let from = |first: usize| [tiers[first..=first].to_vec(), tiers[first..].to_vec()];
    let mut retreats: Vec<_> = (0..tiers.len()).rev().flat_map(from).collect();
    retreats.dedup();
    retreats
}

/// What was known against a workspace's devices before the planner asked them anything.
pub(crate) struct Trust<'a> {
    workspace: &'a Shared,
    faulted: Vec<bool>,
}

impl<'a> Trust<'a> {
    pub fn of(workspace: &'a Shared) -> Self {
        let faulted = workspace.members.iter().map(|member| is_faulted(&member.device)).collect();
        Self { workspace, faulted }
    }

    /// Tests those of these members that are untested. Unless the trust holds, one of them now
    /// answers differently, and the graph must be placed again.
    pub fn holds_for(self, used: impl Iterator<Item = usize>) -> bool {
        let Some(referee) = &self.workspace.referee else { return true };
        let mut is_used = vec![false; self.faulted.len()];
        used.for_each(|member| is_used[member] = true);
        (0..is_used.len()).filter(|&member| is_used[member]).all(|member| {
            let device = &self.workspace.members[member].device;
            device.ensure_tested(referee);
            is_faulted(device) == self.faulted[member]
        })
    }
}

fn is_faulted(device: &Device) -> bool {
    device.self_test().is_some_and(|verdict| verdict.fault.is_some())
}
