//! What the planner asks a device.

use opdock_abi::{self as abi, Sink, Slice, ext};
use opdock_ops::{Attrs, Op, TensorType, Update};
use opdock_sdk::wire::{Bump, Code, Wire, lend_all};
use opdock_sdk::{Cancel, Fusion, Node, Packing, Precision, Rates, Refusal, Tensor};

use super::table::entry;
use super::{Device, OwnOp};
use crate::Result;

/// A device's answer about one node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Support {
    /// It takes the node.
    Yes(Precision),
    /// It does not, for this reason.
    No(String),
}

impl Device {
    /// Asks about one node with dense inputs. It is an error if the node itself is not valid. An own
    /// op that the device's plugin does not declare is refused.
    pub fn supports(
        &self,
        op: &str,
        inputs: &[Option<TensorType>],
        attrs: &Attrs,
    ) -> Result<Support> {
        inputs.iter().flatten().try_for_each(TensorType::validate)?;
        match OwnOp::find(self.own_ops(), op) {
            Ok(None) => {}
            Ok(Some(own)) => {
                let (node, results) = own.validate(inputs, attrs)?;
                return Ok(self.ask_densely(node, results, &[]));
            }
            Err(_) => return Ok(Support::No(Refusal::NoKernel.to_string())),
        }
        let parsed = Op::parse(op, inputs.iter().map(Option::as_ref), attrs)?;
        let (schema, results) = (parsed.schema(), parsed.infer()?);
        if schema.is_view() {
            return Ok(Support::Yes(Precision::Full));
        }
        let dense = |(ty, storage): (Option<&&TensorType>, u32)| {
            Some(Tensor::dense((*ty?).clone(), storage))
        };
        let inputs = parsed.inputs().into_iter().zip(0..).map(dense).collect();
        let (op, attrs) = (op.to_owned(), parsed.attrs());
        let node = Node { name: op.clone(), op, inputs, outputs: Vec::new(), attrs };
        Ok(self.ask_densely(node, results, schema.updates))
    }

    /// Asks about a node that lacks only its outputs.
    fn ask_densely(&self, mut node: Node, results: Vec<TensorType>, updates: &[Update]) -> Support {
        let storages = node.inputs.len() as u32..;
        node.outputs
            .extend(results.into_iter().zip(storages).map(|(ty, id)| Tensor::dense(ty, id)));
        for update in updates {
            node.outputs[update.result].storage = update.input as u32;
        }
        let is_empty = node.outputs.iter().all(|output| output.is_empty());
        if is_empty { Support::Yes(Precision::Full) } else { self.ask(&node) }
    }

    /// `supports_op`. A device that fails to answer has refused.
    pub(crate) fn ask(&self, node: &Node) -> Support {
        let (mut precision, arena) = (abi::Precision::FULL, Bump::new());
        let answer = self.try_call(Cancel::never(), |table, device, call| {
            // SAFETY: the handle is live and locked, and every pointer outlives the call.
            unsafe { entry!(table, supports_op)(device, &node.lend(&arena), &mut precision, call) }
        });
        match answer {
            Ok(()) => Support::Yes(Precision::decode(precision)),
            Err(error) => Support::No(error.message),
        }
    }

    /// The `prepare` extension, unchecked; without it, each node is a group.
    pub(crate) fn prepare(&self, nodes: &[Node]) -> Result<Vec<Fusion>> {
        let Some(prepare) =
            self.table().extension::<ext::Prepare>().and_then(|table| table.prepare)
        else {
            return Ok((0..nodes.len()).map(|node| Fusion::new([node], 0)).collect());
        };
        let (mut fusions, arena) = (Vec::new(), Bump::new());
        // SAFETY: the plugin lends the fusion for the duration of `put`.
        let mut receive = |raw: &ext::Fusion| fusions.extend(unsafe { Fusion::copy(raw) });
        self.call(Cancel::never(), |_, device, call| {
            // SAFETY: the handle is live and locked, and every pointer outlives the call.
            unsafe { prepare(device, lend_all(nodes, &arena), Sink::new(&mut receive), call) }
        })?;
        Ok(fusions)
    }

    /// The `pack_weights` extension's choice for a constant.
    pub(crate) fn choose_packing(
        &self,
        constant: &Tensor,
        consumers: &[&Node],
    ) -> Result<Option<Packing>> {
        let Some(&ext::PackWeights { choose: Some(choose), pack: Some(_) }) =
            self.table().extension()
        else {
            return Ok(None);
        };
        let (mut chosen, arena) = (ext::Packing::default(), Bump::new());
        self.call(Cancel::never(), |_, device, call| {
            let consumers = consumers.iter().map(|node| node.lend(&arena));
            let (constant, consumers) =
                (constant.lend(&arena), Slice::new(arena.alloc_slice_fill_iter(consumers)));
            // SAFETY: the handle is live and locked, and every pointer outlives the call.
            unsafe { choose(device, &constant, consumers, &mut chosen, call) }
        })?;
        let (bytes, row_granule) = (chosen.bytes as usize, chosen.row_granule.max(1) as usize);
        let usable = chosen.layout != 0 && (1..=self.info().buffers.max_size).contains(&bytes);
        Ok(usable.then_some(Packing { layout: chosen.layout, bytes, row_granule }))
    }

    /// The `cost` extension's rates.
    pub(crate) fn rates(&self) -> Option<Rates> {
        let (rates, mut out) = (self.table().extension::<ext::Cost>()?.rates?, Rates::default());
        // SAFETY: the handle is live and locked, and every pointer outlives the call.
        self.try_call(Cancel::never(), |_, device, call| unsafe { rates(device, &mut out, call) })
            .ok()?;
        Some(out)
    }

    /// The `cost` extension's time for a node.
    pub(crate) fn own_estimate(&self, node: &Node) -> Option<f64> {
        let (seconds, mut out, arena) =
            (self.table().extension::<ext::Cost>()?.seconds?, 0.0, Bump::new());
        // SAFETY: the handle is live and locked, and every pointer outlives the call.
        self.try_call(Cancel::never(), |_, device, call| unsafe {
            seconds(device, &node.lend(&arena), &mut out, call)
        })
        .ok()?;
        (out.is_finite() && out >= 0.0).then_some(out)
    }
}
