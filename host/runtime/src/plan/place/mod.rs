//! Placement: gives each task the device that makes the whole run fastest, inside the budgets.
//!
//! `offers` asks the devices, `legalise` settles pins, `prefer` serves the preferred device, `problem`
//! states the rest as numbers, `beam` and `prices` solve that, and `realise` writes out the answer.

mod beam;
mod legalise;
mod offers;
mod prefer;
mod prices;
mod problem;
mod realise;

use std::sync::Arc;

use beam::Pick;
use legalise::Request;
use offers::Offers;
use opdock_sdk::{DeviceKind, Node, Precision};
use prefer::Claim;
use problem::{Candidate, Candidates, Item, Problem, Tariff};
use smallvec::SmallVec;

use super::program::{Program, Storages};
use crate::Result;
use crate::workspace::{Budget, Ledger, Shared};

/// What a plan may put on the devices.
#[derive(Clone)]
pub struct Room {
    /// For constants and state that have no home yet.
    pub homes: Vec<Budget>,
    /// On each device, for the other tensors of any one node.
    pub working: Vec<usize>,
    /// Whether software devices compete with the others. Otherwise they get only what those refuse.
    pub software: bool,
}

/// What placement put on a device, in the terms of [`Room`].
#[derive(Clone, Copy, Default)]
pub struct Load {
    pub homes: usize,
    pub working: usize,
}

/// Why a node is where it is.
#[derive(Clone, Debug, PartialEq)]
pub enum Why {
    Pinned,
    Preferred,
    /// No other device is a candidate.
    Alone,
    Fastest,
    /// This storage lives there.
    Holds(u32),
    /// A device that is faster at it has no room for its weights.
    Crowded,
    /// A device that is faster at it would not repay the copies and the launch.
    Neighbours,
}

/// What a device that did not get a node said.
#[derive(Clone)]
pub enum Verdict {
    Refused(Arc<str>),
    NoRoom,
    /// It is a software device.
    Reserve,
    Able,
}

/// A device's part in one node's placement.
#[derive(Clone)]
pub struct Bid {
    pub device: usize,
    pub verdict: Verdict,
    pub seconds: Option<f64>,
}

pub type Bids = SmallVec<[Bid; 1]>;

/// One node's place.
pub struct Choice {
    pub device: usize,
    pub why: Why,
    /// Those of the other devices.
    pub bids: Bids,
    pub precision: Precision,
    pub seconds: Option<f64>,
    /// The constants that are streamed for it.
    pub streamed: Vec<u32>,
    /// As in [`Task`](super::program::Task).
    pub source: usize,
    pub inserted: bool,
    /// The op that it is a part of, and the refusal that led to that.
    pub lowered: Option<(String, Option<Arc<str>>)>,
}

/// A choice for each node that will run, lowered forms included.
pub struct Placed {
    pub storages: Storages,
    pub choices: Vec<Choice>,
    pub loads: Vec<Load>,
}

/// Places one program, as often as the room changes.
pub struct Placer<'a> {
    workspace: &'a Shared,
    program: &'a Program,
    offers: Offers<'a>,
    requests: Vec<Request>,
    problem: Problem,
}

impl<'a> Placer<'a> {
    /// Fails if no device takes some node.
    pub fn new(workspace: &'a Shared, program: &'a mut Program, ledger: &Ledger) -> Result<Self> {
        let mut offers = Offers::new(&workspace.members, !workspace.policy.guard);
        let requests = legalise::legalise(program, &mut offers, &workspace.members)?;
        Ok(Self { workspace, offers, requests, problem: Problem::new(program, ledger), program })
    }

    pub fn program(&self) -> &'a Program {
        self.program
    }

    /// The choices and their nodes; `None` if there is too little room.
    pub fn place(&mut self, room: &Room) -> Option<(Placed, Vec<Node>)> {
        let claims = self.claims(room);
        for (index, &claim) in claims.iter().enumerate() {
            self.problem.items[index].candidates = self.candidates(index, claim, room);
        }
        let items = &mut self.problem.items;
        if items.iter().any(|item| item.candidates.is_empty()) {
            return None;
        }
        let only = |item: &Item| Pick { device: item.candidates[0].device, streams: false };
        if items.iter().all(|item| item.candidates.len() == 1) {
            let picks: Vec<_> = items.iter().map(only).collect();
            let timed = self.workspace.policy.explain || self.workspace.policy.profile.is_some();
            return self.realise(
                &picks,
                &claims,
                room,
                realise::Context { timed, constrained: false },
            );
        }
        let mut used = vec![false; self.workspace.members.len()];
        for (item, request) in items.iter_mut().zip(&self.requests) {
            for candidate in &mut item.candidates {
                candidate.seconds = self.offers.seconds(request.kind, candidate.device);
                used[candidate.device] = true;
            }
        }
        let tariffs = Tariff::all(&self.workspace.members, &used);
        let (solution, constrained) = prices::solve(&self.problem, &tariffs, &room.homes)?;
        self.realise(&solution.picks, &claims, room, realise::Context { timed: true, constrained })
    }

    /// The device as a candidate for a task, if it has an offer and room to work.
    fn candidate(&mut self, index: usize, device: usize, room: &Room) -> Option<Candidate> {
        let offer = self.offers.answer(self.requests[index].kind, device).ok()?;
        let (item, max_size) = (
            &self.problem.items[index],
            self.workspace.members[device].device.info().buffers.max_size,
        );
        let spare = room.working[device].checked_sub(self.problem.working(item) + offer.working)?;
        let fits = item.reads.iter().all(|&id| self.problem.data[id].bytes <= max_size);
        fits.then_some(Candidate { device, seconds: 0.0, spare })
    }

    fn claims(&mut self, room: &Room) -> Vec<Claim> {
        let tasks = 0..self.requests.len();
        let Some(device) = self.workspace.members.iter().position(|member| member.preferred) else {
            return vec![Claim::Passed; tasks.len()];
        };
        let first_claim = |index: usize| {
            let Request { kind, pin } = self.requests[index];
            if pin.is_some_and(|pin| pin != device)
                || !self.offers.answer(kind, device).is_ok_and(|offer| offer.is_native())
            {
                return Claim::Passed;
            }
            self.candidate(index, device, room).map_or(Claim::Overflowed, |_| Claim::Taken)
        };
        let mut claims: Vec<_> = tasks.map(first_claim).collect();
        let budgets = room.homes.iter().filter(|budget| budget.devices.contains(&device));
        prefer::claim(
            &self.problem,
            device,
            budgets.map(|budget| budget.bytes).min().unwrap_or(usize::MAX),
            &mut claims,
        );
        claims
    }

    /// The devices of the first tier that has any.
    fn candidates(&mut self, index: usize, claim: Claim, room: &Room) -> Candidates {
        let (members, pin) = (&self.workspace.members, self.requests[index].pin);
        let tier = |device: usize| match &members[device] {
            _ if pin.is_some() => (pin == Some(device)).then_some(1),
            member if member.preferred && claim == Claim::Taken => Some(0),
            member if member.preferred && claim == Claim::Overflowed => Some(3),
            member if member.is(DeviceKind::Software) && !room.software => Some(2),
            _ => Some(1),
        };
        let mut tiers = (0..4).map(|wanted| {
            let devices = (0..members.len()).filter(|&device| tier(device) == Some(wanted));
            devices.filter_map(|device| self.candidate(index, device, room)).collect::<Candidates>()
        });
        tiers.find(|candidates| !candidates.is_empty()).unwrap_or_default()
    }
}
