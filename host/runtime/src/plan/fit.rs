//! Runs the passes until the plan fits every device's budget.
//!
//! Working memory, scratch and packed sizes are known only after the last pass. So a device that
//! turns out to be over its budget has its room cut, and the passes run again.

use super::memory::{self, Layout};
use super::place::{Choice, Load, Room, Stop, place};
use super::program::Program;
use super::schedule::Schedule;
use super::{pack, prepare, split};
use crate::workspace::{Ledger, Member, Shared};
use crate::{Bytes, Error, Graph, Result};

/// A plan that is not yet in the ledger.
pub struct Draft {
    pub program: Program,
    pub choices: Vec<Choice>,
    pub schedule: Schedule,
    pub layout: Layout,
    loads: Vec<Load>,
}

pub fn fit(graph: &Graph, program: &Program, workspace: &Shared, ledger: &Ledger) -> Result<Draft> {
    let members = &workspace.members;
    let free: Vec<_> = members
        .iter()
        .map(|member| member.budget.saturating_sub(ledger.held(&member.device)))
        .collect();
    let room = |(member, &free): (&Member, &usize)| Room {
        weights: free,
        working: free.saturating_add(ledger.shareable(&member.device)),
    };
    let mut rooms: Vec<_> = members.iter().zip(&free).map(room).collect();
    loop {
        let draft = match draft(graph, program, workspace, ledger, &rooms) {
            Ok(draft) => draft,
            Err(Stop::Failed(error)) => return Err(error),
            Err(Stop::NoRoom) => return Err(shortfall(graph, program, workspace, ledger, &free)),
        };
        let mut fits = true;
        for (device, member) in members.iter().enumerate() {
            let excess = draft.layout.growth(device, member, ledger).saturating_sub(free[device]);
            let (room, load) = (&mut rooms[device], draft.loads[device]);
            if excess > 0 && load.weights >= excess {
                room.weights = load.weights - excess;
            } else if excess > 0 && load.working > 0 {
                room.working = load.working / 2;
            } else if excess > 0 && load.weights > 0 {
                room.weights = 0;
            } else if excess > 0 {
                return Err(shortfall(graph, program, workspace, ledger, &free));
            }
            fits &= excess == 0;
        }
        if fits {
            return Ok(draft);
        }
    }
}

fn draft(
    graph: &Graph,
    program: &Program,
    workspace: &Shared,
    ledger: &Ledger,
    rooms: &[Room],
) -> Result<Draft, Stop> {
    let members = &workspace.members;
    let mut placed = place(graph, program.clone(), members, ledger, rooms)?;
    let mut schedule = split::split(&mut placed.program, &placed.choices, ledger);
    pack::pack(&mut schedule, members, ledger)?;
    prepare::prepare(&mut schedule, members)?;
    let layout = memory::assign(&schedule, members, workspace.guard);
    Ok(Draft {
        program: placed.program,
        choices: placed.choices,
        schedule,
        layout,
        loads: placed.loads,
    })
}

/// The error for a graph that does not fit: what it needs, what there is, and what would help.
fn shortfall(
    graph: &Graph,
    program: &Program,
    workspace: &Shared,
    ledger: &Ledger,
    free: &[usize],
) -> Error {
    let members = &workspace.members;
    let boundless = vec![Room { weights: usize::MAX, working: usize::MAX }; members.len()];
    let needed: usize = match draft(graph, program, workspace, ledger, &boundless) {
        Ok(draft) => members
            .iter()
            .enumerate()
            .map(|(device, member)| draft.layout.growth(device, member, ledger))
            .sum(),
        Err(Stop::Failed(error)) => return error,
        Err(Stop::NoRoom) => usize::MAX,
    };
    let rooms: Vec<_> = members
        .iter()
        .zip(free)
        .map(|(member, &free)| format!("{} has {}", member.device, Bytes(free)))
        .collect();
    let verdict =
        match needed.saturating_sub(free.iter().fold(0, |sum, &free| free.saturating_add(sum))) {
            0 => "its tensors do not divide that way among the devices that take them".to_owned(),
            missing => format!("{} is missing", Bytes(missing)),
        };
    let advice = match members.iter().any(|member| member.limited) {
        true => "raise --memory-limit",
        false => "use more devices, or a smaller model or --context",
    };
    Error::NoRoom(format!(
        "out of memory: the graph needs {}, and {}; {verdict}; {advice}",
        Bytes(needed),
        rooms.join(", ")
    ))
}
