//! Writes out a placement: lowers what must be lowered, houses or streams each constant, and notes
//! why each node is where it is.

use opdock_sdk::{DeviceKind, Node};

use super::beam::Pick;
use super::legalise::parts;
use super::prefer::Claim;
use super::problem::{Holding, duplicates};
use super::{Bid, Bids, Choice, Load, Placed, Placer, Room, Verdict, Why};
use crate::plan::lower::Rule;
use crate::plan::program::Task;

/// How the picks were made.
#[derive(Clone, Copy)]
pub struct Context {
    /// Whether the devices that have nodes are, or should be, calibrated.
    pub timed: bool,
    /// Whether a budget changed the placement.
    pub constrained: bool,
}

impl Placer<'_> {
    /// `None` if the picks need more than the room.
    pub(super) fn realise(
        &mut self,
        picks: &[Pick],
        claims: &[Claim],
        room: &Room,
        context: Context,
    ) -> Option<(Placed, Vec<Node>)> {
        let members = &self.workspace.members;
        let loads = vec![Load::default(); members.len()];
        let mut placed = Placed {
            storages: self.program.storages.clone(),
            choices: Vec::with_capacity(picks.len()),
            loads,
        };
        let (mut nodes, mut pending) = (Vec::with_capacity(picks.len()), Vec::new());
        // For each storage, its homes; and the devices that it has been streamed to.
        let mut homes: Vec<_> =
            self.problem.data.iter().map(|datum| datum.holding.homes().to_vec()).collect();
        let mut visited = vec![Vec::new(); homes.len()];
        for (index, (task, &Pick { device, streams })) in
            self.program.tasks.iter().zip(picks).enumerate()
        {
            let bids = self.bids(index, device, claims[index], room, context);
            let kind = self.requests[index].kind;
            let seconds = context.timed.then(|| self.offers.seconds(kind, device));
            let why = self.why(index, device, claims[index], &bids, seconds, &homes, context);

            let (item, load) = (&self.problem.items[index], &mut placed.loads[device]);
            let mut working =
                self.problem.working(item) + self.offers.answer(kind, device).ok()?.working;
            let mut streamed = Vec::new();
            for &id in &item.reads {
                let (datum, is_homeless) = (&self.problem.data[id], homes[id].is_empty());
                let is_small = duplicates(members[device].is(DeviceKind::Cpu), datum.bytes);
                match datum.holding {
                    Holding::Computed | Holding::Input => {}
                    _ if homes[id].contains(&device) || visited[id].contains(&device) => {}
                    Holding::State(_) if !is_homeless => working += datum.bytes,
                    Holding::Constant(_) if !is_small && (streams || !is_homeless) => {
                        working += datum.bytes;
                        visited[id].push(device);
                        streamed.push(id as u32);
                    }
                    _ => {
                        load.homes += datum.bytes;
                        homes[id].push(device);
                    }
                }
            }
            load.working = load.working.max(working);

            pending.push((task.clone(), kind, None));
            while let Some((part, kind, refusal)) = pending.pop() {
                let offer = self.offers.answer(kind, device).ok()?;
                if let Some(detour) = &offer.detour {
                    let lowered =
                        self.offers.apply(&detour.rule, &part.node, &mut placed.storages)?;
                    let refusal = refusal
                        .or((detour.rule == Rule::Decompose).then(|| detour.refusal.clone()));
                    let queued = |next: Task| (self.offers.kind_of(&next.node), next);
                    pending.extend(
                        parts(&part, &detour.rule, lowered)
                            .rev()
                            .map(queued)
                            .map(|(kind, next)| (next, kind, refusal.clone())),
                    );
                    continue;
                }
                let is_read = |id: &mut u32| {
                    part.node.inputs.iter().flatten().any(|input| input.storage == *id)
                };
                placed.choices.push(Choice {
                    device,
                    why: why.clone(),
                    bids: bids.clone(),
                    precision: offer.precision,
                    seconds: context.timed.then(|| self.offers.seconds(kind, device)),
                    streamed: streamed.extract_if(.., is_read).collect(),
                    source: part.source,
                    inserted: part.inserted,
                    lowered: part.lowered_from.map(|op| (op, refusal)),
                });
                nodes.push(part.node);
            }
        }
        let homes_fit = room
            .homes
            .iter()
            .all(|budget| budget.total(|device| placed.loads[device].homes) <= budget.bytes);
        let work_fits =
            placed.loads.iter().zip(&room.working).all(|(load, &room)| load.working <= room);
        (homes_fit && work_fits).then_some((placed, nodes))
    }

    /// What the other devices said, as far as they were asked.
    fn bids(
        &mut self,
        index: usize,
        chosen: usize,
        claim: Claim,
        room: &Room,
        context: Context,
    ) -> Bids {
        let (workspace, request) = (self.workspace, self.requests[index]);
        let mut bids = Bids::new();
        for (device, member) in
            workspace.members.iter().enumerate().filter(|(device, _)| *device != chosen)
        {
            let competed = self.problem.items[index]
                .candidates
                .iter()
                .any(|candidate| candidate.device == device);
            let is_reserve = member.is(DeviceKind::Software) && !member.preferred && !competed;
            let is_settled = request.pin.is_some() || claim == Claim::Taken;
            if !workspace.policy.explain && (is_settled || is_reserve) {
                bids.extend((!is_settled).then_some(Bid {
                    device,
                    verdict: Verdict::Reserve,
                    seconds: None,
                }));
                continue;
            }
            let answer = self.offers.answer(request.kind, device);
            let is_timed =
                answer.is_ok() && (workspace.policy.explain || (competed && context.timed));
            let overflowed = member.preferred && claim == Claim::Overflowed;
            let verdict = match answer.as_ref().map(|offer| (offer.is_native(), &offer.detour)) {
                Err(reason) | Ok((false, Some(super::offers::Detour { refusal: reason, .. }))) => {
                    Verdict::Refused(reason.clone())
                }
                Ok(_) if overflowed || self.candidate(index, device, room).is_none() => {
                    Verdict::NoRoom
                }
                Ok(_) if is_reserve && !is_settled => Verdict::Reserve,
                Ok(_) => Verdict::Able,
            };
            bids.push(Bid {
                device,
                verdict,
                seconds: is_timed.then(|| self.offers.seconds(request.kind, device)),
            });
        }
        bids
    }

    #[allow(clippy::too_many_arguments)]
    fn why(
        &self,
        index: usize,
        device: usize,
        claim: Claim,
        bids: &[Bid],
        seconds: Option<f64>,
        homes: &[Vec<usize>],
        context: Context,
    ) -> Why {
        let item = &self.problem.items[index];
        let competed =
            |bid: &&Bid| item.candidates.iter().any(|candidate| candidate.device == bid.device);
        let residents =
            item.reads.iter().copied().filter(|&id| self.problem.data[id].holding.is_resident());
        match residents.max_by_key(|&id| self.problem.data[id].bytes) {
            _ if self.requests[index].pin.is_some() => Why::Pinned,
            _ if claim == Claim::Taken => Why::Preferred,
            _ if item.candidates.len() == 1 => Why::Alone,
            _ if bids.iter().filter(competed).all(|bid| bid.seconds >= seconds) => Why::Fastest,
            Some(id) if homes[id].contains(&device) => Why::Holds(id as u32),
            Some(_) if context.constrained => Why::Crowded,
            _ => Why::Neighbours,
        }
    }
}
