//! What fine-tuning changes in a step's graph: low-rank updates, weights that are state, and their
//! narrow copies.

use std::collections::BTreeMap;
use std::fmt;

use opdock::{Array, Constant, DType, State, TensorType, Value};

use super::Net;
use crate::error::Result;
use crate::weights::{Name, to_f32};

/// A tensor that may be trained.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Trained {
    Weight(Name),
    /// The first matrix of a weight's low-rank update.
    Down(Name),
    /// The second.
    Up(Name),
}

impl Trained {
    /// A delta net's decay must stay negative, so the logarithm of its size is what is trained.
    fn is_logarithm(self) -> bool {
        matches!(self, Self::Weight(Name { part: "ssm_a", .. }))
    }

    /// The tensor for which the trained state stands.
    pub(crate) fn tensor(self, state: Array) -> Result<Array> {
        if !self.is_logarithm() {
            return Ok(state);
        }
        let values = Vec::from_iter(state.to_vec::<f32>()?.iter().map(|x| -x.exp()));
        Ok(Array::new(state.shape.clone(), &values)?)
    }
}

impl fmt::Display for Trained {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Weight(name) => write!(f, "{name}"),
            Self::Down(name) => write!(f, "{name}.lora_a"),
            Self::Up(name) => write!(f, "{name}.lora_b"),
        }
    }
}

/// How a model is trained.
pub(crate) struct Tuning {
    /// The model's own weights are trained, and not its adapter.
    pub(crate) is_whole: bool,
    /// The dtype in which products read f32 weights.
    pub(crate) precision: DType,
    pub(crate) states: BTreeMap<Trained, (State, Value)>,
}

impl Net<'_> {
    /// The product with the matrix `part`, and with its low-rank update if the adapter has one.
    pub(super) fn product(&mut self, part: &'static str, matrix: Value, x: Value) -> Result<Value> {
        let (name, matrix) =
            (Name { layer: self.layer, part, kind: "weight" }, self.narrowed(matrix)?);
        let y = self.graph.named(part).mul_mat(matrix, x)?;
        let Some(update) = self.adapter.updates.get(&name) else { return Ok(y) };
        let down = self.resident(Trained::Down(name), update.down.clone())?;
        let up = self.resident(Trained::Up(name), update.up.clone())?;
        let h = self.graph.named(format!("{part}.lora_a")).mul_mat(down, x)?;
        let h = self.graph.named(format!("{part}.lora_scale")).scale(h, update.scale)?;
        let h = self.graph.named(format!("{part}.lora_b")).mul_mat(up, h)?;
        Ok(self.graph.named(format!("{part}.lora")).add(h, y)?)
    }

    /// A constant; or f32 state that starts with its values, if it is trained.
    pub(super) fn resident(&mut self, which: Trained, constant: Constant) -> Result<Value> {
        let is_trained = |tuning: &&mut Tuning| match which {
            Trained::Weight(name) => tuning.is_whole && name.part != "rope_freqs",
            _ => !tuning.is_whole,
        };
        let Some(tuning) = self.tuning.as_mut().filter(is_trained) else {
            return Ok(self.graph.constant(&which.to_string(), constant));
        };
        if let Some(&(_, value)) = tuning.states.get(&which) {
            return Ok(value);
        }
        let ty = TensorType::new(DType::F32, constant.shape.clone());
        let fill = move |bytes: &mut [u8]| {
            let mut values = to_f32(&constant);
            if which.is_logarithm() {
                values.iter_mut().for_each(|value| *value = (-*value).max(f32::MIN_POSITIVE).ln());
            }
            bytes.copy_from_slice(bytemuck::cast_slice(&values));
        };
        let state = State::new(Constant::computed(ty, fill)?);
        let value = self.graph.state(&which.to_string(), &state);
        tuning.states.insert(which, (state, value));
        if which.is_logarithm() {
            return Ok(self.graph.exp(value).and_then(|size| self.graph.neg(size))?);
        }
        Ok(value)
    }

    /// The matrix, as training's products read it.
    pub(super) fn narrowed(&mut self, matrix: Value) -> Result<Value> {
        match &self.tuning {
            Some(tuning) if self.graph.ty(matrix)?.dtype == DType::F32 => {
                self.converted(matrix, tuning.precision)
            }
            _ => Ok(matrix),
        }
    }

    pub(super) fn converted(&mut self, x: Value, dtype: DType) -> Result<Value> {
        if self.graph.ty(x)?.dtype == dtype {
            return Ok(x);
        }
        let name = self.graph.name(x)?;
        let own = self.layer.and_then(|_| name.splitn(3, '.').nth(2)).unwrap_or(name);
        let name = format!("{own}.{dtype}");
        Ok(self.graph.named(name).cast(x, dtype)?)
    }
}
