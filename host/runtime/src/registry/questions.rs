//! What the planner asks a device.

use opdock_ops::{Attrs, Op, TensorType, Update};
use opdock_sdk::{ErrorKind, Fusion, Node, Packing, Precision, Rates, Refusal, Tensor};

use super::{Device, OwnOp};
use crate::cost::MAX_SECONDS;
use crate::{Error, Result, lock};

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

    /// `supports_op`, for a node whose tensors each fit a buffer. A device that fails to answer has
    /// refused.
    pub(crate) fn ask(&self, node: &Node) -> Support {
        let largest = crate::Bytes(self.info().buffers.max_size);
        let mut sizes = node.tensors().map(|tensor| tensor.byte_range().end);
        if let Some(size) = sizes.find(|&size| size > largest.0).map(crate::Bytes) {
            return Support::No(format!("a tensor is {size}, and its largest buffer is {largest}"));
        }
        match self.try_call(|backend, device| backend.supports(device, node)) {
            Ok(precision) => Support::Yes(precision),
            Err(error) if error.kind == ErrorKind::Unsupported => Support::No(error.message),
            Err(error) => {
                *lock(&self.0.unanswered) = Some(Error::from_plugin(self.id(), error.clone()));
                Support::No(error.message)
            }
        }
    }

    /// An error if it has failed to answer since the last call.
    pub(crate) fn check_answers(&self) -> Result<()> {
        lock(&self.0.unanswered).take().map_or(Ok(()), Err)
    }

    /// The `prepare` extension, unchecked; without it, each node is a group.
    pub(crate) fn prepare(&self, nodes: &[Node]) -> Result<Vec<Fusion>> {
        let alone = || (0..nodes.len()).map(|node| Fusion::new([node], 0)).collect();
        Ok(self.call(|backend, device| backend.prepare(device, nodes))?.unwrap_or_else(alone))
    }

    /// The `pack_weights` extension's choice for a constant.
    pub(crate) fn choose_packing(
        &self,
        constant: &Tensor,
        consumers: &[&Node],
    ) -> Result<Option<Packing>> {
        let chosen =
            self.call(|backend, device| backend.choose_packing(device, constant, consumers))?;
        let usable = chosen.filter(|packing| (1..=self.largest_request()).contains(&packing.bytes));
        Ok(usable.map(|packing| Packing {
            row_granule: packing.row_granule.clamp(1, constant.rows().max(1)),
            ..packing
        }))
    }

    /// The `cost` extension's rates.
    pub(crate) fn rates(&self) -> Option<Rates> {
        self.try_call(|backend, device| backend.rates(device)).ok()?
    }

    /// The `cost` extension's time for a node.
    pub(crate) fn own_estimate(&self, node: &Node) -> Option<f64> {
        let seconds = self.try_call(|backend, device| backend.seconds(device, node)).ok()?;
        seconds.filter(|seconds| (0.0..=MAX_SECONDS).contains(seconds))
    }
}
