//! Gives each constant its layout: that of a home that it has, or one that its device chooses.

use opdock_sdk::{Node, Packing, Role, Tensor};

use super::schedule::{Kind, Schedule, splits_mut};
use crate::workspace::{Ledger, Member, Resident};
use crate::{Device, Result, Support, TensorType};

pub fn pack(schedule: &mut Schedule, members: &[Member], ledger: &Ledger) -> Result<()> {
    let mut nodes: Vec<&mut Node> =
        splits_mut(&mut schedule.steps).flat_map(|split| &mut split.nodes).collect();
    let mut readers = vec![Vec::new(); schedule.locals.len()];
    for (index, node) in nodes.iter().enumerate() {
        for input in node.inputs.iter().flatten().filter(|input| input.role == Role::Constant) {
            readers[input.storage as usize].push(index);
        }
    }
    for ((id, local), mut readers) in (0..).zip(&mut schedule.locals).zip(readers) {
        let Kind::Resident { resident: Resident::Constant(constant), home, packing, .. } =
            &mut local.kind
        else {
            continue;
        };
        readers.dedup();
        let device = &members[local.device].device;
        let whole =
            Tensor { role: Role::Constant, ..Tensor::dense(TensorType::clone(constant), id) };
        let consumers: Vec<Node> = readers.iter().map(|&index| nodes[index].clone()).collect();
        let views = consumers.iter().flat_map(Node::tensors).filter(|tensor| tensor.storage == id);
        let packable = views.into_iter().all(|view| *view == whole);
        let usable = |packing: &Option<Packing>| {
            packing
                .is_none_or(|packing| packable && accepts(device, &consumers, id, packing.layout))
        };
        let homes =
            ledger.homes(constant.identity()).iter().filter(|home| home.device == local.device);
        *home = homes.into_iter().find(|home| usable(&home.packing)).cloned();
        *packing = match home {
            Some(home) => home.packing,
            None if packable => {
                Some(device.choose_packing(&whole, &consumers)?).filter(usable).flatten()
            }
            None => None,
        };
        if let Some(packing) = packing {
            local.bytes = packing.bytes;
            readers.iter().for_each(|&index| set_layout(nodes[index], id, packing.layout));
        }
    }
    Ok(())
}

fn accepts(device: &Device, consumers: &[Node], storage: u32, layout: u32) -> bool {
    consumers.iter().all(|node| {
        let mut node = node.clone();
        set_layout(&mut node, storage, layout);
        matches!(device.ask(&node), Support::Yes(_))
    })
}

fn set_layout(node: &mut Node, storage: u32, layout: u32) {
    let views = node.inputs.iter_mut().flatten().filter(|input| input.storage == storage);
    views.for_each(|view| view.layout = layout);
}
