//! A model on its devices, with the cache of the tokens that it has seen.
//!
//! Sequence `s` owns the cache rows from `s · length`, and slot `s` of each recurrent state.

mod options;
mod recurrent;
mod steps;

use opdock::{Array, Graph, Plan, Progress, Value, Workspace};

pub use self::options::ContextOptions;
use self::recurrent::Mark;
use self::steps::{StepBuilder, Steps};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::net::{Bucket, Input, Placed, SAMPLING};
use crate::sample::{Candidate, Sampling};

/// A token to append to a sequence.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Entry {
    /// The sequence's index.
    pub sequence: usize,
    /// The token's id.
    pub token: u32,
}

impl Entry {
    /// This token, for that sequence.
    pub fn new(sequence: usize, token: u32) -> Self {
        Self { sequence, token }
    }
}

/// A step's graph, the values of its inputs, and its logits.
type DescribedStep = (Graph, Vec<(Value, Array)>, Value);

#[derive(Clone, Default)]
struct Sequence {
    /// The tokens in its cache.
    tokens: Vec<u32>,
    mark: Option<Mark>,
}

/// A running model.
pub struct Context {
    steps: Steps,
    /// The plan of the largest step. It holds the working memory that all steps share.
    placement: Plan,
    decoding: Plan,
    batch: usize,
    top_k: usize,
    vocabulary: usize,
    sequences: Vec<Sequence>,
    /// The current step's tokens.
    pending: Vec<Placed>,
}

impl Context {
    pub(crate) fn new(
        model: &Model,
        workspace: Workspace,
        options: ContextOptions,
    ) -> Result<Self> {
        match Self::place(model, workspace.clone(), options) {
            Err(Error::Runtime(opdock::Error::Unsupported { name, .. }))
                if name.starts_with(SAMPLING) =>
            {
                Self::place(model, workspace, ContextOptions { top_k: 0, ..options })
            }
            placed => placed,
        }
    }

    fn place(model: &Model, workspace: Workspace, options: ContextOptions) -> Result<Self> {
        let ContextOptions { sequences, all_logits, top_k, .. } = options;
        let cache = options.cache(model.config())?;
        let batch = options.batch.min(cache.rows());
        let mut builder = StepBuilder::new(model, cache);
        let one = Bucket { top_k, ..Bucket::of(1) };
        let largest = Bucket { tokens: batch, one_row: !all_logits && batch > 1, ..one };
        let (largest, decode) = (builder.build(largest)?, builder.build(one)?);
        // The first plan decides where the weights live. Decoding runs most, so it chooses, in the
        // room that the largest steps leave.
        workspace.reserve(&largest.graph, largest.outputs())?;
        if sequences > 1 {
            let tokens = steps::round_up(sequences).min(batch);
            let all = builder.build(Bucket {
                tokens,
                run_len: model.is_recurrent().then_some(1),
                ..one
            })?;
            workspace.reserve(&all.graph, all.outputs())?;
        }
        // Where neither fits, the largest says best how much is missing.
        let or_largest = |error| largest.plan(&workspace).err().unwrap_or(error);
        let decoding = decode.plan(&workspace).map_err(or_largest)?;
        Ok(Self {
            placement: largest.plan(&workspace)?,
            decoding,
            steps: Steps::new(builder, workspace),
            batch,
            top_k,
            vocabulary: decode.vocabulary,
            sequences: vec![Sequence::default(); sequences],
            pending: Vec::new(),
        })
    }

    /// The most tokens that one sequence holds.
    pub fn length(&self) -> usize {
        self.steps.builder.cache.length
    }

    /// The most tokens in one step.
    pub fn batch(&self) -> usize {
        self.batch
    }

    /// The number of logits for one token.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// The plan of the largest step, which needs the most working memory. It may stream weights.
    pub fn placement(&self) -> &Plan {
        &self.placement
    }

    /// The plan of a step of one token, which says where the weights and the cache live.
    pub fn decoding(&self) -> &Plan {
        &self.decoding
    }

    /// The tokens in a sequence's cache.
    pub fn tokens(&self, sequence: usize) -> &[u32] {
        self.sequences.get(sequence).map_or(&[], |sequence| &sequence.tokens)
    }

    /// Whether some layers fold the past into one state. Such a model steps back only to its start
    /// or to a [mark](Self::mark).
    pub fn is_recurrent(&self) -> bool {
        self.steps.builder.model.is_recurrent()
    }

    /// The graph and plan of the step that feeds `tokens` tokens, at most a batch, and gives the
    /// last one's result.
    #[doc(hidden)]
    pub fn plan(&mut self, tokens: usize) -> Result<(Graph, Plan)> {
        let step = self.steps.builder.build(self.bucket(tokens, true, self.top_k))?;
        let plan = step.plan(&self.steps.workspace)?;
        Ok((step.graph, plan))
    }

    /// The step that feeds `tokens` to sequence 0 from position `start`, for a caller that runs it
    /// itself: its graph, the values of its inputs, and its logits, a row for each token.
    #[doc(hidden)]
    pub fn describe_step(&mut self, start: usize, tokens: &[u32]) -> Result<DescribedStep> {
        self.check_length(start.saturating_add(tokens.len()))?;
        self.check_prompt(tokens)?;
        let place = |(position, &token)| Placed { token, sequence: 0, position, slot: position };
        let placed: Vec<_> = (start..).zip(tokens).map(place).collect();
        let bucket = Bucket::of(tokens.len());
        let step = self.steps.builder.build(bucket)?;
        let fill = |&(input, value): &(Input, Value)| {
            let mut values = Vec::new();
            input.fill(&mut values, &placed, bucket);
            Ok((value, Array::new(step.graph.ty(value)?.shape.clone(), &values)?))
        };
        let inputs = step.inputs.iter().map(fill).collect::<Result<_>>()?;
        Ok((step.graph, inputs, step.logits))
    }

    /// Loads the weights, and compiles what [`Self::feed_top`] needs for this many tokens, ahead of
    /// time. Without [`ContextOptions::top_k`], that serves [`Self::feed`] too.
    pub fn prepare(&mut self, tokens: usize, progress: impl FnMut(Progress)) -> Result<()> {
        self.prepare_as(tokens, true, progress)
    }

    /// As [`Self::prepare`], for [`Self::feed_top`] or else for [`Self::feed`].
    pub(crate) fn prepare_as(
        &mut self,
        tokens: usize,
        top: bool,
        mut progress: impl FnMut(Progress),
    ) -> Result<()> {
        let top_k = if top { self.top_k } else { 0 };
        for count in [tokens.min(self.batch), tokens % self.batch] {
            if count > 0 {
                self.steps.compile(self.bucket(count, true, top_k), &mut progress)?;
            }
        }
        Ok(())
    }

    /// As [`Self::prepare`], for what [`Self::feed_batch`] needs for these entries.
    pub fn prepare_batch(
        &mut self,
        entries: &[Entry],
        mut progress: impl FnMut(Progress),
    ) -> Result<()> {
        self.check_batch(entries)?;
        let mut rest = entries;
        while let Some((_, bucket)) = self.next_step(&mut rest, 0) {
            self.steps.compile(bucket, &mut progress)?;
        }
        Ok(())
    }

    /// Appends tokens to a sequence, and gives the logits of the token that follows them.
    pub fn feed(&mut self, sequence: usize, tokens: &[u32]) -> Result<&[f32]> {
        self.append(sequence, tokens, 0)?;
        Ok(self.steps.logits())
    }

    /// As [`Self::feed`], but gives only the [`top_k`](ContextOptions::top_k) likeliest tokens. The
    /// device chooses them, so the other logits never leave it. If no device can, it gives all.
    pub fn feed_top(&mut self, sequence: usize, tokens: &[u32]) -> Result<&[Candidate]> {
        self.append(sequence, tokens, self.top_k)?;
        Ok(self.steps.candidates(self.vocabulary))
    }

    /// Appends up to a batch of tokens, of any sequences, together. Gives the logits after each,
    /// `[entries, vocabulary]`.
    pub fn feed_batch(&mut self, entries: &[Entry]) -> Result<&[f32]> {
        self.append_batch(entries, 0)?;
        Ok(self.steps.logits())
    }

    /// As [`Self::feed_batch`], with the results of [`Self::feed_top`]: equally many for each entry.
    pub fn feed_batch_top(&mut self, entries: &[Entry]) -> Result<&[Candidate]> {
        self.append_batch(entries, self.top_k)?;
        Ok(self.steps.candidates(self.vocabulary))
    }

    /// Lets a recurrent model come back to where a sequence now ends, in place of its last mark.
    /// Other models can go back anywhere, and need none.
    pub fn mark(&mut self, sequence: usize) -> Result<()> {
        let len = self.tokens(sequence).len();
        if self.is_recurrent() && len > 0 {
            self.sequences[sequence].mark = Some(self.steps.save(sequence, len)?);
        }
        Ok(())
    }

    /// Forgets all but the first `len` tokens of a sequence. A recurrent model goes back as far as
    /// it must, and is fed the rest of them again.
    pub fn truncate(&mut self, sequence: usize, len: usize) -> Result<()> {
        let Some(wanted) = self.tokens(sequence).get(..len).map(<[u32]>::to_vec) else {
            return Ok(());
        };
        match self.go_back(sequence, len)? {
            kept if kept < len => self.append(sequence, &wanted[kept..], self.top_k),
            _ => Ok(()),
        }
    }

    /// Keeps what it can of what a sequence shares with the start of `tokens`, and gives its length:
    /// the rest is left to feed. That includes the last token, whose logits are not cached.
    pub fn keep_prefix(&mut self, sequence: usize, tokens: &[u32]) -> Result<usize> {
        let shared =
            self.tokens(sequence).iter().zip(tokens).take_while(|(old, new)| old == new).count();
        self.go_back(sequence, shared.min(tokens.len().saturating_sub(1)))
    }

    /// Refuses a sequence of more tokens than it holds, as feeding them would.
    pub fn check_length(&self, tokens: usize) -> Result<()> {
        self.steps.builder.model.config().check_length(tokens, self.length())
    }

    /// Refuses an id that the model has no embedding for, as feeding it would.
    pub fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        match tokens.iter().find(|&&token| token as usize >= self.vocabulary) {
            Some(token) => Err(Error::Invalid(format!(
                "token {token} is outside the vocabulary of {}",
                self.vocabulary
            ))),
            None => Ok(()),
        }
    }

    /// Whether [`Self::feed_top`] gives every token that this sampling may draw.
    pub(crate) fn serves(&self, sampling: &Sampling) -> bool {
        self.top_k == 0 || (1..=self.top_k).contains(&sampling.candidates())
    }

    pub(crate) fn check_prompt(&self, tokens: &[u32]) -> Result<()> {
        if tokens.is_empty() {
            return Err(Error::Invalid("the prompt has no tokens".into()));
        }
        self.check_tokens(tokens)
    }

    /// Shortens a sequence to at most `len` tokens, and gives its new length.
    fn go_back(&mut self, index: usize, mut len: usize) -> Result<usize> {
        if len >= self.tokens(index).len() {
            return Ok(self.tokens(index).len());
        }
        if self.is_recurrent() {
            let mark = &mut self.sequences[index].mark;
            mark.take_if(|mark| mark.len > len);
            self.steps.restore(index, mark.as_ref())?;
            len = mark.as_ref().map_or(0, |mark| mark.len);
        }
        self.sequences[index].tokens.truncate(len);
        Ok(len)
    }

    /// Refuses `added` more tokens for a sequence that is not there, or has no room for them.
    fn check_room(&self, sequence: usize, added: usize) -> Result<()> {
        let count = self.sequences.len();
        if sequence >= count {
            return Err(Error::Invalid(format!("there is no sequence {sequence} among {count}")));
        }
        self.check_length(self.tokens(sequence).len() + added)
    }

    fn append(&mut self, sequence: usize, tokens: &[u32], top_k: usize) -> Result<()> {
        self.check_room(sequence, tokens.len())?;
        self.check_prompt(tokens)?;
        for chunk in tokens.chunks(self.batch) {
            self.steps.clear();
            let entries = chunk.iter().map(|&token| Entry { sequence, token });
            self.step(entries, self.bucket(chunk.len(), true, top_k))?;
        }
        Ok(())
    }

    fn check_batch(&self, entries: &[Entry]) -> Result<()> {
        let (count, batch) = (entries.len(), self.batch);
        if !(1..=batch).contains(&count) {
            return Err(Error::Invalid(format!("a step takes 1 to {batch} tokens, not {count}")));
        }
        for entry in entries {
            let added = entries.iter().filter(|other| other.sequence == entry.sequence).count();
            self.check_room(entry.sequence, added)?;
            self.check_tokens(&[entry.token])?;
        }
        Ok(())
    }

    fn append_batch(&mut self, mut entries: &[Entry], top_k: usize) -> Result<()> {
        self.check_batch(entries)?;
        self.steps.clear();
        while let Some((now, bucket)) = self.next_step(&mut entries, top_k) {
            self.step(now.iter().copied(), bucket)?;
        }
        Ok(())
    }

    /// Takes as many of the entries as one step can run together.
    fn next_step<'a>(
        &self,
        entries: &mut &'a [Entry],
        top_k: usize,
    ) -> Option<(&'a [Entry], Bucket)> {
        let (first, is_recurrent) = (entries.first()?.sequence, self.is_recurrent());
        let len = if is_recurrent { recurrent::step_len(entries) } else { entries.len() };
        let now = entries.split_off(..len)?;
        let apart = is_recurrent && now[len - 1].sequence != first;
        Some((now, Bucket { run_len: apart.then_some(1), ..self.bucket(len, false, top_k) }))
    }

    fn bucket(&self, tokens: usize, last_only: bool, top_k: usize) -> Bucket {
        let tokens = steps::round_up(tokens.clamp(1, self.batch)).min(self.batch);
        Bucket { tokens, one_row: last_only && tokens > 1, run_len: None, top_k }
    }

    /// Runs one step of checked entries. If it fails, the sequences hold the tokens that they held;
    /// but a recurrent model that is cancelled in mid-step goes back to its marks.
    fn step(&mut self, entries: impl Iterator<Item = Entry>, bucket: Bucket) -> Result<()> {
        let length = self.length();
        self.pending.clear();
        for Entry { sequence, token } in entries {
            let tokens = &mut self.sequences[sequence].tokens;
            let position = tokens.len();
            tokens.push(token);
            let slot = sequence * length + position;
            self.pending.push(Placed { token, sequence, position, slot });
        }
        let Err(error) = self.steps.execute(bucket, &self.pending) else { return Ok(()) };
        for placed in &self.pending {
            self.sequences[placed.sequence].tokens.truncate(placed.position);
        }
        if matches!(error, Error::Runtime(opdock::Error::Cancelled)) {
            self.recover()?;
        }
        Err(error)
    }

    /// Makes the cache usable after a step that was cut short. Of keys and values, that step wrote
    /// only rows that are now past their sequences' ends.
    fn recover(&mut self) -> Result<()> {
        let states = self.steps.builder.cache.layers.iter().flatten();
        let touched = states.filter(|state| self.steps.workspace.salvage(state)).count();
        if touched > 0 && self.is_recurrent() {
            for (index, Sequence { tokens, mark }) in self.sequences.iter_mut().enumerate() {
                self.steps.restore(index, mark.as_ref())?;
                tokens.truncate(mark.as_ref().map_or(0, |mark| mark.len));
            }
        }
        Ok(())
    }
}
