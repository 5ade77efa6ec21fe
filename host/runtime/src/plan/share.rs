//! Spares the copies between devices that can both import the host's memory: the tensor is then one
//! piece of that memory, and its copy is only a wait. Such pieces are not reused within a run.

use super::schedule::{Kind, Schedule, Step};
use crate::platform::page_size;
use crate::workspace::Member;

/// A plan shares at most this much; the rest is copied.
const MAX_SHARED: usize = 64 << 20;

pub fn share(schedule: &mut Schedule, members: &[Member]) {
    let mut writes = vec![0; schedule.locals.len()];
    for step in &schedule.steps {
        match step {
            Step::Run(split) => split
                .nodes
                .iter()
                .flat_map(|node| &node.outputs)
                .for_each(|output| writes[output.storage as usize] += 1),
            Step::Copy { to, .. } | Step::Stream { to, .. } => writes[*to as usize] += 1,
        }
    }
    let mut room = members
        .iter()
        .fold(MAX_SHARED, |room, member| room.min(member.device.info().buffers.max_size));
    for step in &schedule.steps {
        let &Step::Copy { from, to, .. } = step else { continue };
        let can_share = |id: u32| {
            let local = &schedule.locals[id as usize];
            let device = &members[local.device].device;
            let is_plain = matches!(local.kind, Kind::Working)
                && local.padding == 0
                && writes[id as usize] == 1;
            is_plain
                && device.useful_import().is_some()
                && device.info().buffers.alignment <= page_size()
        };
        let source = &schedule.locals[from as usize];
        let size =
            if source.shared.is_some() { 0 } else { source.bytes.next_multiple_of(page_size()) };
        if can_share(from) && can_share(to) && size <= room {
            room -= size;
            let piece = *schedule.locals[from as usize].shared.get_or_insert(from);
            schedule.locals[to as usize].shared = Some(piece);
        }
    }
}
