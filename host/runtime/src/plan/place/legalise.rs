//! Resolves pins, and takes apart the nodes that no one device can compute alone: a plugin with no
//! `cont`, say, then gets its inputs made dense by another.

use opdock_sdk::Node;

use super::offers::Offers;
use crate::error::invalid;
use crate::plan::lower::{self, Rule};
use crate::plan::program::{Program, Task};
use crate::registry::full_id;
use crate::workspace::Member;
use crate::{Error, Result};

/// What placement knows of a task before it starts.
#[derive(Clone, Copy)]
pub struct Request {
    pub kind: usize,
    pub pin: Option<usize>,
}

/// Leaves only tasks that some device has an offer for, and gives the request of each.
pub fn legalise(
    program: &mut Program,
    offers: &mut Offers,
    members: &[Member],
) -> Result<Vec<Request>> {
    let room = Vec::with_capacity(program.tasks.len());
    let mut given = std::mem::replace(&mut program.tasks, room).into_iter();
    let (mut pending, mut requests) = (Vec::new(), Vec::with_capacity(given.len()));
    while let Some(task) = pending.pop().or_else(|| given.next()) {
        let pin = task.pin.as_deref().map(|id| pinned(&task.node, id, members)).transpose()?;
        let kind = offers.kind_of(&task.node);
        let mut judge = Judge { offers, devices: members.len() };
        let wanted = pin.or(members.iter().position(|member| member.preferred));
        let helped = wanted
            .filter(|_| !judge.is_taken(kind, wanted))
            .and_then(|device| judge.densified(&task.node, device));
        let rule = match helped {
            Some(rule) => rule,
            None if judge.is_taken(kind, pin) => {
                requests.push(Request { kind, pin });
                program.tasks.push(task);
                continue;
            }
            None if pin.is_some() => return Err(refusal(&task.node, kind, pin, offers, members)),
            None => match judge.spread(&task.node) {
                Some(rule) => rule,
                None => {
                    let nodes = offers.may_lower.then(|| lower::own_op(&task.node, program));
                    let refused = || refusal(&task.node, kind, pin, offers, members);
                    let nodes = nodes.flatten().ok_or_else(refused)?;
                    pending.extend(parts(&task, &Rule::Decompose, nodes).rev());
                    continue;
                }
            },
        };
        let nodes =
            offers.apply(&rule, &task.node, &mut program.storages).expect("it has just been tried");
        pending.extend(parts(&task, &rule, nodes).rev());
    }
    Ok(requests)
}

/// The tasks that a rule's nodes are. Only the node itself keeps its pin.
pub fn parts<'a>(
    task: &'a Task,
    rule: &'a Rule,
    nodes: Vec<Node>,
) -> impl DoubleEndedIterator<Item = Task> + 'a {
    nodes.into_iter().map(move |node| {
        let is_lowered = *rule == Rule::Decompose;
        let is_itself = !is_lowered && node.op == task.node.op;
        Task {
            node,
            source: task.source,
            pin: task.pin.clone().filter(|_| is_itself),
            inserted: task.inserted || !is_itself,
            lowered_from: task
                .lowered_from
                .clone()
                .or_else(|| is_lowered.then(|| task.node.op.clone())),
        }
    })
}

fn pinned(node: &Node, id: &str, members: &[Member]) -> Result<usize> {
    let id = full_id(id);
    members.iter().position(|member| member.device.id() == id).ok_or_else(|| {
        let ids: Vec<_> = members.iter().map(|member| member.device.id()).collect();
        invalid!("{node}: it is pinned to {id:?}, but the devices in use are {}", ids.join(", "))
    })
}

fn refusal(
    node: &Node,
    kind: usize,
    pin: Option<usize>,
    offers: &mut Offers,
    members: &[Member],
) -> Error {
    let asked =
        members.iter().enumerate().filter(|(device, _)| pin.is_none_or(|pin| pin == *device));
    let refusals = asked.filter_map(|(device, member)| {
        Some((member.device.id().to_owned(), offers.answer(kind, device).err()?.to_string()))
    });
    Error::Unsupported {
        op: node.op.clone(),
        name: node.name.clone(),
        refusals: refusals.collect(),
    }
}

struct Judge<'a, 'b> {
    offers: &'a mut Offers<'b>,
    devices: usize,
}

impl Judge<'_, '_> {
    /// Whether this device, or else any, has an offer.
    fn is_taken(&mut self, kind: usize, device: Option<usize>) -> bool {
        device
            .map_or(0..self.devices, |device| device..device + 1)
            .any(|device| self.offers.answer(kind, device).is_ok())
    }

    /// A rule after which `device` takes the node, and others make its inputs dense.
    fn densified(&mut self, node: &Node, device: usize) -> Option<Rule> {
        self.offers.rules(node).into_iter().filter(|rule| matches!(rule, Rule::Dense(_))).find(
            |rule| {
                self.offers.try_out(rule, node).is_some_and(|parts| {
                    parts.iter().all(|part| {
                        let kind = self.offers.kind_of(part);
                        self.is_taken(kind, (part.op == node.op).then_some(device))
                    })
                })
            },
        )
    }

    /// A rule whose parts the devices can compute between them. A rule for all the inputs stands
    /// for those for each one, which would multiply the search.
    fn spread(&mut self, node: &Node) -> Option<Rule> {
        let rules = self.offers.rules(node);
        let widest = rules.chunk_by(|a, b| std::mem::discriminant(a) == std::mem::discriminant(b));
        widest
            .filter_map(<[Rule]>::last)
            .find(|rule| {
                self.offers.try_out(rule, node).is_some_and(|parts| {
                    parts.iter().all(|part| {
                        let kind = self.offers.kind_of(part);
                        self.is_taken(kind, None) || self.spread(part).is_some()
                    })
                })
            })
            .cloned()
    }
}
