//! Gives each constant its form: that of a home that it has, a layout that its device chooses, or
//! its mapped file where the device can use that in place.

use opdock_sdk::{Node, Role, Tensor};
use smallvec::SmallVec;

use super::schedule::{Kind, Schedule, splits_mut};
use crate::workspace::{Form, Ledger, Resident, Shared};
use crate::{Constant, Data, Device, Result, Support, TensorType};

pub fn pack(schedule: &mut Schedule, workspace: &Shared, ledger: &Ledger) -> Result<()> {
    let mut nodes: Vec<&mut Node> =
        splits_mut(&mut schedule.steps).flat_map(|split| &mut split.nodes).collect();
    let mut readers = vec![SmallVec::<[usize; 2]>::new(); schedule.locals.len()];
    for (index, node) in nodes.iter().enumerate() {
        for input in node.inputs.iter().flatten().filter(|input| input.role != Role::Intermediate) {
            readers[input.storage as usize].push(index);
        }
    }
    for ((id, local), mut readers) in (0..).zip(&mut schedule.locals).zip(readers) {
        let (constant, home, role) = match &mut local.kind {
            Kind::Resident { resident: Resident::Constant(constant), home } => {
                (&*constant, Some(home), Role::Constant)
            }
            Kind::Streamed(constant) => (&*constant, None, Role::Input),
            _ => continue,
        };
        readers.dedup();
        let device = &workspace.members[local.device].device;
        let whole = Tensor { role, ..Tensor::dense(TensorType::clone(constant), id) };
        let consumers: Vec<&Node> = readers.iter().map(|&index| &*nodes[index]).collect();
        let is_read_whole = consumers
            .iter()
            .flat_map(|node| node.tensors())
            .all(|view| view.storage != id || *view == whole);
        let usable = |form: &Form| match form {
            Form::Plain | Form::Imported { lead: 0 } => true,
            Form::Packed(_) if !is_read_whole => false,
            _ => accepts(device, &consumers, id, *form),
        };
        let mut homes =
            ledger.homes(constant.identity()).iter().filter(|home| home.device == local.device);
        let known = homes.find(|known| home.is_some() && usable(&known.form));
        local.form = match known {
            Some(known) => known.form,
            None => {
                let packing =
                    if is_read_whole { device.choose_packing(&whole, &consumers)? } else { None };
                let import =
                    import(device, constant).filter(|_| home.is_some() && !workspace.policy.guard);
                packing
                    .map(Form::Packed)
                    .into_iter()
                    .chain(import)
                    .find(usable)
                    .unwrap_or(Form::Plain)
            }
        };
        if let Some(home) = home {
            *home = known.cloned();
        }
        match local.form {
            Form::Plain => {}
            Form::Packed(packing) => local.bytes = packing.bytes,
            Form::Imported { lead } => local.bytes += lead,
        }
        readers.iter().for_each(|&index| recast(nodes[index], id, local.form));
    }
    Ok(())
}

/// The imported form, if the device can use the constant where it lies in its file. Values may
/// start past the device's alignment, as a view's do; blocks may not.
fn import(device: &Device, constant: &Constant) -> Option<Form> {
    let terms =
        device.useful_import().filter(|terms| terms.file_mappings && constant.is_importable())?;
    let buffers = device.info().buffers;
    let lead = constant.as_bytes().as_ptr().addr() % buffers.alignment;
    let is_aligned = lead == 0
        || (!constant.dtype.is_block() && lead.is_multiple_of(constant.dtype.block_bytes()));
    let fits = constant.bytes() + 2 * terms.alignment.max(buffers.alignment) <= buffers.max_size;
    (is_aligned && fits && buffers.alignment <= crate::platform::page_size())
        .then_some(Form::Imported { lead })
}

fn accepts(device: &Device, consumers: &[&Node], storage: u32, form: Form) -> bool {
    consumers.iter().all(|&node| {
        let mut node = node.clone();
        recast(&mut node, storage, form);
        matches!(device.ask(&node), Support::Yes(_))
    })
}

/// Makes the node read the constant in this form.
fn recast(node: &mut Node, storage: u32, form: Form) {
    for view in node.inputs.iter_mut().flatten().filter(|input| input.storage == storage) {
        match form {
            Form::Plain => {}
            Form::Packed(packing) => view.layout = packing.layout,
            Form::Imported { lead } => view.offset += lead,
        }
    }
}
