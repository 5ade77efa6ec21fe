//! The graph of a batch's loss, and its inputs.

use std::collections::BTreeMap;

use opdock::train::{Objective, Trainer};
use opdock::{Array, DType, State, Value};

use super::data::{IGNORED, Sequence};
use crate::error::Result;
use crate::model::Model;
use crate::net::{Bucket, Cache, Input, Net, Placed, Trained, Tuning};

/// The logits of a batch are never whole. They are made for so many tokens at a time, or for half of
/// all, and each part goes as soon as its gradient has been passed on.
const LOGIT_ROWS: usize = 1024;

/// What a batch's graph is fed.
pub(super) struct Inputs {
    bucket: Bucket,
    seq: usize,
    model: Vec<(Input, Value)>,
    labels: Value,
    /// For each part of the logits, what its mean loss is multiplied by.
    shares: Value,
    part_len: usize,
}

/// The objective of `batch` sequences of `seq` tokens, its inputs, and the trained tensors.
pub(super) fn build(
    model: &Model,
    [batch, seq]: [usize; 2],
    tuning: Tuning,
) -> Result<(Objective, Inputs, BTreeMap<Trained, State>)> {
    let (mut weights, dtypes) = (model.weights(), [tuning.precision; 2]);
    let mut cache = Cache { length: seq, sequences: batch, dtypes, layers: Vec::new() };
    let bucket = Bucket { run_len: Some(seq), ..Bucket::of(batch * seq) };
    let mut net = Net::new(model, &mut weights, &mut cache, bucket);
    net.tuning = Some(tuning);
    let hidden = (model.architecture.build)(&mut net)?;

    let (body, tokens) = (net.graph.nodes().len(), bucket.tokens);
    let part_len = tokens.div_ceil(2).min(LOGIT_ROWS);
    let labels = net.graph.input("labels", DType::I32, [tokens]);
    let shares = net.graph.input("shares", DType::F32, [tokens.div_ceil(part_len)]);
    let mut loss = net.graph.fill(vec![1], 0.0, DType::F32)?;
    for (part, start) in (0..).zip((0..tokens as i64).step_by(part_len)) {
        net.graph.set_scope(&format!("head.{part}"));
        let rows = net.graph.slice(hidden, 0, start, start + part_len as i64)?;
        let logits = net.logits(rows)?;
        let labels = net.graph.slice(labels, 0, start, start + part_len as i64)?;
        let mean = net.graph.named("loss").cross_entropy_loss(logits, labels)?;
        let share = net.graph.slice(shares, 0, part, part + 1)?;
        loss = net.graph.mul(mean, share).and_then(|term| net.graph.add(loss, term))?;
    }

    let Net { graph, inputs: model, layer_starts, tuning, .. } = net;
    let results = |nodes: std::ops::Range<usize>| graph.nodes()[nodes].iter().map(|x| x.outputs[0]);
    let recomputed = results(body..graph.nodes().len()).collect();
    // Of a layer, only its last result, the residual stream, must be kept.
    let recomputable = layer_starts.windows(2).flat_map(|at| results(at[0]..at[1] - 1)).collect();
    let states = tuning.map(|tuning| tuning.states).unwrap_or_default();
    let mut objective = Objective::new(graph, loss, states.values().map(|x| x.1).collect());
    (objective.recomputed, objective.recomputable) = (recomputed, recomputable);
    let states = states.into_iter().map(|(which, (state, _))| (which, state)).collect();
    Ok((objective, Inputs { bucket, seq, model, labels, shares, part_len }, states))
}

impl Inputs {
    /// The share of any number of sequences in the mean loss of `all`. If the trainer `learns`, it
    /// sums their gradients.
    pub(super) fn loss(
        &self,
        trainer: &mut Trainer,
        sequences: &[&Sequence],
        all: &[&Sequence],
        learns: bool,
    ) -> Result<f32> {
        let (scored, mut loss) = (all.iter().map(|sequence| sequence.scored()).sum(), 0.0);
        for batch in sequences.chunks(self.bucket.tokens / self.seq) {
            let inputs = self.of(batch, scored)?;
            let inputs = inputs.iter().map(|(input, data)| (*input, data));
            loss += if learns { trainer.accumulate(inputs) } else { trainer.evaluate(inputs) }?;
        }
        Ok(loss)
    }

    /// For up to a batch of sequences. The loss is then their sum over `scored` tokens.
    fn of(&self, batch: &[&Sequence], scored: usize) -> Result<Vec<(Value, Array)>> {
        let (tokens, seq) = (self.bucket.tokens, self.seq);
        let place = |slot: usize| {
            let (sequence, position) = (slot / seq, slot % seq);
            let at = batch
                .get(sequence)
                .and_then(|x| x.tokens.get(position).zip(x.labels.get(position)));
            let (&token, &label) = at.unwrap_or((&0, &IGNORED));
            (Placed { token, sequence, position, slot }, label)
        };
        let (placed, labels): (Vec<_>, Vec<_>) = (0..tokens).map(place).unzip();
        let share =
            |part: &[i32]| part.iter().filter(|&&x| x != IGNORED).count() as f32 / scored as f32;
        let shares = Vec::from_iter(labels.chunks(self.part_len).map(share));
        let mut inputs = vec![
            (self.labels, Array::new([tokens], &labels)?),
            (self.shares, Array::new([shares.len()], &shares)?),
        ];
        for &(input, value) in &self.model {
            let mut values = Vec::new();
            input.fill(&mut values, &placed, self.bucket);
            inputs.push((value, Array::new([values.len()], &values)?));
        }
        Ok(inputs)
    }
}
