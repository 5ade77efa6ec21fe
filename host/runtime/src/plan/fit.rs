//! Runs the passes until the plan fits every budget.
//!
//! Working memory, scratch and packed sizes are known only after the last pass. So where a budget
//! turns out to be exceeded, the room for placement is cut and the passes run again.

use super::memory::{self, Layout};
use super::place::{Placed, Placer, Room};
use super::program::Program;
use super::schedule::Schedule;
use super::{order, pack, prepare, share, split};
use crate::workspace::{Budget, Ledger, Shared};
use crate::{Bytes, DeviceKind, Error, Result};

/// A plan that is not yet in the ledger.
pub struct Draft {
    pub placed: Placed,
    pub schedule: Schedule,
    pub layout: Layout,
}

pub struct Fitter<'a> {
    workspace: &'a Shared,
    ledger: &'a Ledger,
    placer: Placer<'a>,
    /// What is left of each budget.
    left: Vec<Budget>,
}

impl<'a> Fitter<'a> {
    pub fn new(
        workspace: &'a Shared,
        program: &'a mut Program,
        ledger: &'a Ledger,
    ) -> Result<Self> {
        let held: Vec<_> =
            workspace.members.iter().map(|member| ledger.held(&member.device)).collect();
        let left = |budget: &Budget| Budget {
            bytes: budget.bytes.saturating_sub(budget.total(|device| held[device])),
            ..budget.clone()
        };
        let placer = Placer::new(workspace, program, ledger)?;
        Ok(Self { workspace, ledger, placer, left: ledger.budgets.iter().map(left).collect() })
    }

    /// The fastest draft that fits. Software devices and then reserved memory are given up to it only
    /// where it does not fit otherwise.
    pub fn fit(&mut self) -> Result<Draft> {
        let members = &self.workspace.members;
        let has_software =
            members.len() > 1 && members.iter().any(|member| member.is(DeviceKind::Software));
        let has_reserve = self.ledger.reserved.iter().any(|&bytes| bytes > 0);
        for (reserve, software) in [(true, false), (true, true), (false, false), (false, true)] {
            if (has_reserve || !reserve)
                && (has_software || !software)
                && let Some(draft) = self.fit_within(self.room(reserve, software))?
            {
                return Ok(draft);
            }
        }
        // Placement counts tensors that fusion then saves, so it may give up too early.
        let mut drafts = Vec::from_iter(self.boundless(false)?);
        drafts.extend(if has_software { self.boundless(true)? } else { None });
        match drafts.iter().position(|draft| self.first_excess(draft).is_none()) {
            Some(index) => Ok(drafts.swap_remove(index)),
            None => Err(self.shortfall(&drafts)),
        }
    }

    /// The draft that there would be with no budgets.
    pub fn boundless(&mut self, software: bool) -> Result<Option<Draft>> {
        let working = vec![usize::MAX; self.workspace.members.len()];
        self.draft(&Room { homes: Vec::new(), working, software }, false)
    }

    fn room(&self, reserve: bool, software: bool) -> Room {
        let shareable: Vec<_> = self
            .workspace
            .members
            .iter()
            .map(|member| self.ledger.shareable(&member.device))
            .collect();
        let withheld = |device: usize| {
            if reserve { self.ledger.reserved[device].saturating_sub(shareable[device]) } else { 0 }
        };
        let homes = self.left.iter().map(|budget| Budget {
            bytes: budget.bytes.saturating_sub(budget.total(withheld)),
            ..budget.clone()
        });
        let working = (0..shareable.len())
            .map(|device| self.left_on(device).saturating_add(shareable[device]));
        Room { homes: homes.collect(), working: working.collect(), software }
    }

    /// The most that one device could still be given.
    pub fn left_on(&self, device: usize) -> usize {
        self.left
            .iter()
            .filter(|budget| budget.devices.contains(&device))
            .map(|budget| budget.bytes)
            .min()
            .unwrap_or(0)
    }

    fn fit_within(&mut self, mut room: Room) -> Result<Option<Draft>> {
        let mut may_share = !self.workspace.policy.guard;
        loop {
            let Some(draft) = self.draft(&room, may_share)? else { return Ok(None) };
            let Some((index, excess)) = self.first_excess(&draft) else { return Ok(Some(draft)) };
            let (budget, loads) = (&self.left[index], &draft.placed.loads);
            let homes = budget.total(|device| loads[device].homes);
            let busiest = budget
                .devices
                .iter()
                .copied()
                .max_by_key(|&device| loads[device].working)
                .unwrap_or(0);
            tracing::debug!(
                "a draft is {} over the budget of devices {:?}, with {} of new homes there",
                Bytes(excess),
                budget.devices,
                Bytes(homes)
            );
            if draft.layout.shared_bytes > 0 {
                may_share = false;
            } else if homes >= excess {
                room.homes[index].bytes = homes - excess;
            } else if loads[busiest].working > 0 {
                room.working[busiest] = loads[busiest].working * 3 / 4;
            } else {
                return Ok(None);
            }
        }
    }

    /// The first budget that the draft exceeds, and by how much.
    fn first_excess(&self, draft: &Draft) -> Option<(usize, usize)> {
        let growth = self.growth(draft);
        let excess =
            |budget: &Budget| budget.total(|device| growth[device]).saturating_sub(budget.bytes);
        self.left.iter().map(excess).enumerate().find(|&(_, excess)| excess > 0)
    }

    fn growth(&self, draft: &Draft) -> Vec<usize> {
        self.workspace
            .members
            .iter()
            .enumerate()
            .map(|(device, member)| draft.layout.growth(device, member, self.ledger))
            .collect()
    }

    fn draft(&mut self, room: &Room, may_share: bool) -> Result<Option<Draft>> {
        let members = &self.workspace.members;
        let Some((mut placed, mut nodes)) = self.placer.place(room) else { return Ok(None) };
        order::overlap(&mut nodes, &mut placed.choices, members);
        let mut schedule = split::split(self.placer.program(), &placed, nodes, self.ledger);
        pack::pack(&mut schedule, self.workspace, self.ledger)?;
        prepare::prepare(&mut schedule, members)?;
        if may_share {
            share::share(&mut schedule, members);
        }
        let layout = memory::assign(&schedule, members, self.workspace.policy.guard);
        Ok(Some(Draft { placed, schedule, layout }))
    }

    /// The error for a graph that does not fit: what it needs, what there is, and what would help.
    fn shortfall(&self, boundless: &[Draft]) -> Error {
        let needs = boundless.iter().map(|draft| self.growth(draft).iter().sum::<usize>());
        let Some(needed) = needs.min() else {
            let cause = "a tensor is larger than the largest buffer of each device that takes it";
            return Error::NoRoom(format!("out of memory: {cause}"));
        };
        let members = &self.workspace.members;
        // All the devices together have no more than any budget and the devices outside it.
        let outside = |budget: &Budget| {
            (0..members.len())
                .filter(|device| !budget.devices.contains(device))
                .fold(0usize, |sum, device| sum.saturating_add(self.left_on(device)))
        };
        let available = self
            .left
            .iter()
            .map(|budget| budget.bytes.saturating_add(outside(budget)))
            .min()
            .unwrap_or(0);
        let rooms: Vec<_> = members
            .iter()
            .enumerate()
            .map(|(device, member)| {
                format!("{} has {}", member.device, Bytes(self.left_on(device)))
            })
            .collect();
        let verdict = match needed.saturating_sub(available) {
            0 => "its tensors do not divide that way among the devices that take them".to_owned(),
            missing => format!("{} is missing", Bytes(missing)),
        };
        let advice = match self.left.iter().any(|budget| budget.is_limit) {
            true => {
                "raise --memory-limit or, for a model, use a smaller --context (in training, --seq) or --batch"
            }
            false => {
                "allow more devices with --device or, for a model, use a smaller --context (in training, --seq), --batch or file"
            }
        };
        let beside = match members.iter().map(|member| self.ledger.held(&member.device)).sum() {
            0 => String::new(),
            held => format!(" beside the {} that earlier plans hold", Bytes(held)),
        };
        Error::NoRoom(format!(
            "out of memory: the graph needs {}{beside}, and {}; {verdict}; {advice}",
            Bytes(needed),
            rooms.join(", ")
        ))
    }
}
