//! Plans, compiles and runs a model's steps.
//!
//! A plan has fixed shapes, so tokens are fed in buckets: a count is rounded up, and the padding
//! writes no cache row and sees none. Each bucket is compiled when it is first needed.

use std::collections::HashMap;
use std::collections::hash_map::Entry::{Occupied, Vacant};

use opdock::{Graph, Plan, Progress, Session, Value, Workspace};

use crate::error::Result;
use crate::model::Model;
use crate::net::{Bucket, Cache, Input, Net, Placed};
use crate::sample::Candidate;
use crate::weights::Weights;

/// The graph of one step.
pub(super) struct StepGraph {
    pub(super) graph: Graph,
    pub(super) inputs: Vec<(Input, Value)>,
    /// Of all tokens, or of those that `ids` names.
    pub(super) logits: Value,
    ids: Option<Value>,
    pub(super) vocabulary: usize,
}

impl StepGraph {
    pub(super) fn outputs(&self) -> impl Iterator<Item = Value> + use<> {
        [Some(self.logits), self.ids].into_iter().flatten()
    }

    pub(super) fn plan(&self, workspace: &Workspace) -> Result<Plan> {
        Ok(workspace.plan(&self.graph, self.outputs())?)
    }
}

/// Builds steps of any size over one set of weights and one cache.
pub(super) struct StepBuilder {
    pub(super) model: Model,
    weights: Weights,
    pub(super) cache: Cache,
}

impl StepBuilder {
    pub(super) fn new(model: &Model, cache: Cache) -> Self {
        Self { model: model.clone(), weights: model.weights(), cache }
    }

    pub(super) fn build(&mut self, bucket: Bucket) -> Result<StepGraph> {
        let mut net = Net::new(&self.model, &mut self.weights, &mut self.cache, bucket);
        let logits = (self.model.architecture.build)(&mut net).and_then(|x| net.logits(x))?;
        let vocabulary = net.graph.ty(logits)?.row_len();
        let (logits, ids) = net.likeliest(logits)?;
        Ok(StepGraph { graph: net.graph, inputs: net.inputs, logits, ids, vocabulary })
    }
}

/// A compiled bucket.
struct Step {
    session: Session,
    inputs: Vec<(Input, Value)>,
    logits: Value,
    ids: Option<Value>,
    /// The values in a row of each result.
    row_len: usize,
}

/// The compiled buckets, and what they gave.
pub(super) struct Steps {
    pub(super) builder: StepBuilder,
    pub(super) workspace: Workspace,
    compiled: HashMap<Bucket, Step>,
    /// One input, or the ids of one result.
    staging: Vec<i32>,
    /// The rows of results so far. `logits` is longer, so that it is not cleared for each step.
    logits: Vec<f32>,
    filled: usize,
    candidates: Vec<Candidate>,
}

impl Steps {
    pub(super) fn new(builder: StepBuilder, workspace: Workspace) -> Self {
        let (compiled, staging, logits, filled, candidates) = Default::default();
        Self { builder, workspace, compiled, staging, logits, filled, candidates }
    }

    pub(super) fn compile(&mut self, bucket: Bucket, progress: impl FnMut(Progress)) -> Result<()> {
        let slot = match self.compiled.entry(bucket) {
            Occupied(_) => return Ok(()),
            Vacant(slot) => slot,
        };
        let step = self.builder.build(bucket)?;
        let session = step.plan(&self.workspace)?.compile_with(progress)?;
        let StepGraph { graph, inputs, logits, ids, .. } = step;
        let row_len = graph.ty(ids.unwrap_or(logits))?.row_len();
        slot.insert(Step { session, inputs, logits, ids, row_len });
        Ok(())
    }

    /// Forgets the results so far.
    pub(super) fn clear(&mut self) {
        self.filled = 0;
        self.candidates.clear();
    }

    /// Runs one step, and adds a row of results for each real token, or for the last.
    pub(super) fn execute(&mut self, bucket: Bucket, real: &[Placed]) -> Result<()> {
        self.compile(bucket, |_| ())?;
        let step = self.compiled.get_mut(&bucket).expect("it was just compiled");
        let mut run = step.session.start();
        for &(input, value) in &step.inputs {
            input.fill(&mut self.staging, real, bucket);
            run.write(value, &self.staging)?;
        }
        run.execute()?;

        let rows = if bucket.one_row { [1, 1] } else { [bucket.tokens, real.len()] };
        let [len, real_len] = rows.map(|rows| rows * step.row_len);
        let added = (self.filled + len).saturating_sub(self.logits.len());
        self.logits.try_reserve(added).map_err(|_| {
            opdock::Error::NoRoom(format!("the host has no memory for {len} logits"))
        })?;
        self.logits.resize(self.logits.len() + added, 0.0);
        let logits = &mut self.logits[self.filled..][..len];
        run.read(step.logits, logits)?;
        self.filled += real_len;
        if let Some(ids) = step.ids {
            self.staging.resize(len, 0);
            run.read(ids, &mut self.staging)?;
            let pairs = self.staging.iter().zip(&logits[..real_len]);
            self.candidates
                .extend(pairs.map(|(&id, &logit)| Candidate { token: id as u32, logit }));
        }
        Ok(())
    }

    pub(super) fn logits(&self) -> &[f32] {
        &self.logits[..self.filled]
    }

    /// What the device chose; or, after steps that chose nothing, every token of every row.
    pub(super) fn candidates(&mut self, vocabulary: usize) -> &[Candidate] {
        if self.candidates.is_empty() {
            let rows = self.logits[..self.filled].chunks(vocabulary);
            self.candidates.extend(rows.flat_map(Candidate::all));
        }
        &self.candidates
    }
}

/// The bucket for a number of tokens: exact up to 8, then four sizes to each doubling, so that
/// padding is under a fifth of a step.
pub(super) fn round_up(tokens: usize) -> usize {
    tokens.next_multiple_of((tokens.next_power_of_two() / 8).max(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_waste_little() {
        assert_eq!([1, 7, 9, 37, 300, 512].map(round_up), [1, 7, 10, 40, 320, 512]);
        assert!(
            (1..5000)
                .all(|tokens| (tokens..=tokens + round_up(tokens) / 5).contains(&round_up(tokens)))
        );
    }
}
