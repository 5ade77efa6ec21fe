//! What a trainer minimises, and the graph that sums its gradients.

use crate::error::invalid;
use crate::{Array, DType, Graph, Origin, Result, State, Value};

/// A loss, and the state that is trained to lower it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Objective {
    /// The forward pass.
    pub graph: Graph,
    /// One float.
    pub loss: Value,
    /// Values that are f32 [state](Graph::state). A `cast` of one trains in mixed precision.
    pub trained: Vec<Value>,
    /// Values that the backward pass computes where it needs them, so that they are not kept. If the
    /// loss is among them, whatever only it needs is computed there alone, and so just once.
    pub recomputed: Vec<Value>,
    /// More such values, for when the best device has no room to keep them.
    pub recomputable: Vec<Value>,
}

/// A trained tensor, with what a trainer keeps for it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Parameter {
    /// Its name in the graph.
    pub name: String,
    /// Its values.
    pub values: State,
    /// The sum of its gradients since the last update.
    pub gradient: State,
    /// AdamW's running mean and variance; SGD has none.
    pub moments: Vec<State>,
}

impl Objective {
    /// An objective that recomputes nothing.
    pub fn new(graph: Graph, loss: Value, trained: Vec<Value>) -> Self {
        Self { graph, loss, trained, recomputed: Vec::new(), recomputable: Vec::new() }
    }

    pub(super) fn parameters(&self, moments: usize) -> Result<Vec<Parameter>> {
        if self.trained.is_empty() {
            return Err(invalid!("there is nothing to train"));
        }
        let parameter = |&value: &Value| {
            let name = self.graph.name(value)?.to_owned();
            match self.graph.origin(value)? {
                Origin::State(values) if values.dtype == DType::F32 => {
                    let zeros = || State::zeros(DType::F32, values.shape.clone());
                    let moments = (0..moments).map(|_| zeros()).collect::<Result<_>>()?;
                    Ok(Parameter { name, values: values.clone(), gradient: zeros()?, moments })
                }
                _ => Err(invalid!("{name:?} cannot be trained, since it is not f32 state")),
            }
        };
        self.trained.iter().map(parameter).collect()
    }

    /// The forward pass, and its loss in f32.
    pub(super) fn forward(&self) -> Result<(Graph, Value)> {
        in_f32(self.graph.clone(), self.loss)
    }

    /// Both passes, adding to each parameter's sum; and the loss in f32.
    pub(super) fn with_backward(
        &self,
        parameters: &[Parameter],
        is_short: bool,
    ) -> Result<(Graph, Value)> {
        let mut graph = self.graph.clone();
        let spared = if is_short { &self.recomputable[..] } else { &[] };
        let recomputed = [&self.recomputed, spared].concat();
        // A step of descent at the rate −1 adds in place.
        let upwards = graph.constant("upwards", Array::new([1], &[-1f32])?);
        let mut add = |graph: &mut Graph, index: usize, gradient| {
            let Parameter { name, gradient: sum, .. } = &parameters[index];
            let sum = graph.state(&format!("{name}.gradient"), sum);
            graph.opt_step_sgd(sum, gradient, upwards, None).map(drop)
        };
        let loss =
            crate::grad::backward(&mut graph, self.loss, &self.trained, &recomputed, &mut add)?;
        in_f32(graph, loss)
    }
}

fn in_f32(mut graph: Graph, loss: Value) -> Result<(Graph, Value)> {
    let is_wide = graph.ty(loss)?.dtype == DType::F32;
    let loss = if is_wide { loss } else { graph.cast(loss, DType::F32)? };
    Ok((graph, loss))
}
