//! The graph that moves the parameters.

use std::collections::VecDeque;

use super::Parameter;
use crate::error::invalid;
use crate::{Array, DType, Graph, Op, Result, Unary, Value};

/// How gradients become a step, as in PyTorch.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Method {
    /// AdamW.
    AdamW {
        /// The decay of the running mean and of the running variance.
        betas: [f64; 2],
        /// Added to the root of the variance.
        eps: f32,
    },
    /// Plain descent, with no momentum.
    Sgd,
}

/// A method and its settings. The default is AdamW, with no decay and no clipping.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Optimiser {
    /// AdamW or SGD.
    pub method: Method,
    /// Each step takes this share of a parameter, times the rate, off it.
    pub weight_decay: f32,
    /// Gradients whose joint Euclidean norm is larger are scaled down to it.
    pub clip: Option<f32>,
}

impl Default for Optimiser {
    fn default() -> Self {
        let method = Method::AdamW { betas: [0.9, 0.999], eps: 1e-8 };
        Self { method, weight_decay: 0.0, clip: None }
    }
}

impl Optimiser {
    /// Sets [`method`](Self::method).
    #[must_use]
    pub fn with_method(self, method: Method) -> Self {
        Self { method, ..self }
    }

    /// Sets [`weight_decay`](Self::weight_decay).
    #[must_use]
    pub fn with_weight_decay(self, weight_decay: f32) -> Self {
        Self { weight_decay, ..self }
    }

    /// Sets [`clip`](Self::clip).
    #[must_use]
    pub fn with_clip(self, clip: f32) -> Self {
        Self { clip: Some(clip), ..self }
    }
}

/// An update's graph, and its inputs.
pub(super) struct Update {
    pub graph: Graph,
    pub rate: Value,
    pub step: Value,
}

impl Optimiser {
    pub(super) fn moments(&self) -> usize {
        if self.method == Method::Sgd { 0 } else { 2 }
    }

    pub(super) fn graph(&self, parameters: &[Parameter]) -> Result<Update> {
        let mut graph = Graph::new();
        let (rate, step) =
            (graph.input("rate", DType::F32, [1]), graph.input("step", DType::I64, [1]));
        let sum_of = |p: &Parameter| graph.state(&format!("{}.gradient", p.name), &p.gradient);
        let sums = Vec::from_iter(parameters.iter().map(sum_of));
        let factor = self.clip.map(|limit| clipping(&mut graph, &sums, limit)).transpose()?;
        let mut number =
            |name, value: f32| Array::new([1], &[value]).map(|x| graph.constant(name, x));
        let (zero, one, weight_decay) =
            (number("zero", 0.0)?, number("one", 1.0)?, self.weight_decay);
        for (Parameter { name, values, moments, .. }, grad) in parameters.iter().zip(sums) {
            let param = graph.state(name, values);
            let op = match self.method {
                Method::Sgd => Op::OptStepSgd { param, grad, rate, factor, weight_decay },
                Method::AdamW { betas: [beta1, beta2], eps } => {
                    let mean = graph.state(&format!("{name}.mean"), &moments[0]);
                    let variance = graph.state(&format!("{name}.variance"), &moments[1]);
                    Op::OptStepAdamw {
                        param,
                        grad,
                        mean,
                        variance,
                        rate,
                        step,
                        factor,
                        beta1,
                        beta2,
                        eps,
                        weight_decay,
                    }
                }
            };
            let moved = graph.named(format!("{name}.update")).op(op)?;
            // A whole decay, with no share of any gradient, clears in place.
            let clear = Op::OptStepSgd {
                param: grad,
                grad: moved,
                rate: one,
                factor: Some(zero),
                weight_decay: 1.0,
            };
            graph.named(format!("{name}.clear")).op(clear)?;
        }
        Ok(Update { graph, rate, step })
    }
}

/// min(1, limit / (norm + 1e-6)), as PyTorch has it.
fn clipping(graph: &mut Graph, gradients: &[Value], limit: f32) -> Result<Value> {
    if !(limit > 0.0 && limit.is_finite()) {
        return Err(invalid!("gradients cannot be clipped to a norm of {limit}"));
    }
    graph.set_scope("clip");
    let square = |&gradient| graph.sqr(gradient).and_then(|squares| graph.sum(squares));
    let mut sums: VecDeque<_> = gradients.iter().map(square).collect::<Result<_>>()?;
    // Adding in pairs leaves few steps that must wait for each other.
    while sums.len() > 1 {
        let pair = graph.add(sums[0], sums[1])?;
        sums.drain(..2);
        sums.push_back(pair);
    }
    let x = graph.sqrt(sums[0])?;
    let excess =
        graph.op(Op::Unary { f: Unary::Scale { scale: limit.recip(), bias: 1e-6 / limit }, x })?;
    let excess = graph.clamp(excess, 1.0, f32::INFINITY)?;
    let factor = graph.fill(vec![1], 1.0, DType::F32).and_then(|one| graph.div(one, excess));
    graph.set_scope("");
    factor
}
