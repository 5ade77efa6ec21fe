//! Training data as sequences of tokens, and the order in which they are taken.

use std::path::Path;

use opdock::ops::IGNORED_LABEL;

use super::Settings;
use super::records::{self, Record};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::text::Tokenizer;

/// Tokens, each with the one that should follow it, or with [`IGNORED`].
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Sequence {
    pub(super) tokens: Vec<u32>,
    pub(super) labels: Vec<i32>,
}

pub(super) const IGNORED: i32 = IGNORED_LABEL as i32;

impl Sequence {
    pub(super) fn scored(&self) -> usize {
        self.labels.iter().filter(|&&label| label != IGNORED).count()
    }
}

/// The sequences of a file, in its order. Each record starts a sequence, and a long one goes on in
/// the next.
#[derive(Clone, Debug, Default)]
pub struct Dataset {
    pub(super) sequences: Vec<Sequence>,
    /// The lengths of the JSON records that did not fit in one sequence.
    long: Vec<usize>,
}

impl Dataset {
    /// Reads plain text, or JSON records with `text`, `tokens` or `messages`, into sequences of at
    /// most [`Settings::seq`] tokens. Only text needs the model to have a tokenizer.
    pub fn read(path: impl AsRef<Path>, model: &Model, settings: &Settings) -> Result<Self> {
        settings.check()?;
        let (path, mut data, mut loaded) = (path.as_ref(), Self::default(), None);
        let (weights, _) = model.survey()?;
        let embeddings = weights.constants.iter().find(|(name, _)| name.part == "token_embd");
        let vocabulary = embeddings.map_or(0, |(_, table)| table.rows());
        records::read(path, |record| {
            let is_prose = matches!(record, Record::Prose(_));
            let tokens = match record {
                Record::Tokens(tokens) => Ok(tokens),
                text => match &mut loaded {
                    Some(tokenizer) => tokenize(text, tokenizer),
                    empty => Tokenizer::load(model.checkpoint())
                        .and_then(|tokenizer| tokenize(text, empty.insert(tokenizer))),
                },
            };
            let tokens = tokens.map_err(|error| error.to_string())?;
            if let Some((id, _)) = tokens.iter().find(|(id, _)| *id as usize >= vocabulary) {
                return Err(format!("token {id} is outside the vocabulary of {vocabulary}"));
            }
            let len = tokens.iter().rposition(|&(_, is_scored)| is_scored).unwrap_or(0);
            data.long.extend((len > settings.seq && !is_prose).then_some(len));
            data.push(&tokens, settings.seq);
            Ok(())
        })?;
        if data.is_empty() {
            return Err(Error::file(
                path,
                "there is nothing to learn from: no token follows another",
            ));
        }
        Ok(data)
    }

    /// The number of sequences.
    pub fn len(&self) -> usize {
        self.sequences.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.sequences.is_empty()
    }

    /// For each JSON record that was cut into several sequences, the length that would hold it whole.
    #[doc(hidden)]
    pub fn long_records(&self) -> &[usize] {
        &self.long
    }

    /// The tokens that count towards the loss.
    pub fn scored(&self) -> usize {
        self.sequences.iter().map(Sequence::scored).sum()
    }

    /// Adds a record's tokens, each with whether it is to be predicted.
    fn push(&mut self, record: &[(u32, bool)], seq: usize) {
        let Some(last) = record.iter().rposition(|&(_, is_scored)| is_scored) else { return };
        let label = |&(id, is_scored): &(u32, bool)| if is_scored { id as i32 } else { IGNORED };
        let pieces = record[..last].chunks(seq).zip(record[1..=last].chunks(seq));
        let sequences = pieces.map(|(tokens, next)| Sequence {
            tokens: tokens.iter().map(|&(id, _)| id).collect(),
            labels: next.iter().map(label).collect(),
        });
        self.sequences.extend(sequences.filter(|sequence| sequence.scored() > 0));
    }

    /// Takes this share of the sequences off the end: at least one, unless it is 0.
    pub(super) fn split_off(&mut self, share: f32) -> Result<Self> {
        let count = ((self.len() as f32 * share).round() as usize).max((share > 0.0).into());
        match self.len().saturating_sub(count) {
            0 => Err(Error::Invalid(format!(
                "holding out {count} of {} sequences leaves none to train on",
                self.len()
            ))),
            kept => Ok(Self { sequences: self.sequences.split_off(kept), long: Vec::new() }),
        }
    }

    /// Changes if any token does.
    pub(super) fn fingerprint(&self) -> u64 {
        let words = self.sequences.iter().flat_map(|Sequence { tokens, labels }| {
            tokens.iter().copied().chain(labels.iter().map(|&label| label as u32)).chain([u32::MAX])
        });
        hash(words)
    }

    /// The indices of the sequences in a shuffled pass. Checkpoints rely on this order.
    pub(super) fn order(&self, seed: u64, pass: usize) -> Vec<usize> {
        let (mut order, key) = (Vec::from_iter(0..self.len()), mix(mix(seed) ^ pass as u64));
        order.sort_by_key(|&index| mix(key ^ index as u64));
        order
    }
}

fn all_scored(ids: Vec<u32>) -> Vec<(u32, bool)> {
    ids.into_iter().map(|id| (id, true)).collect()
}

fn tokenize(record: Record, tokenizer: &Tokenizer) -> Result<Vec<(u32, bool)>> {
    Ok(match record {
        Record::Tokens(tokens) => tokens,
        Record::Prose(text) | Record::Text(text) if text.trim().is_empty() => Vec::new(),
        Record::Prose(text) => all_scored(tokenizer.encode_long(&text)?),
        Record::Text(text) => {
            all_scored(tokenizer.encode_long(&text)?.into_iter().chain(tokenizer.end()).collect())
        }
        Record::Chat(messages) => tokenizer.encode_replies(&messages)?,
    })
}

pub(super) fn hash(words: impl Iterator<Item = u32>) -> u64 {
    words.fold(0, |hash, word| mix(hash ^ u64::from(word)))
}

/// A step of SplitMix64, which maps different words to different words.
fn mix(word: u64) -> u64 {
    let word = word.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_record_loses_no_prediction() {
        let mut data = Dataset::default();
        let scored = [0, 0, 0, 1, 1, 0, 1, 0].map(|flag| flag == 1);
        data.push(&Vec::from_iter((10..).zip(scored)), 2);
        let sequence = |tokens: [u32; 2], labels: [i32; 2]| Sequence {
            tokens: tokens.into(),
            labels: labels.into(),
        };
        assert_eq!(
            data.sequences,
            [sequence([12, 13], [13, 14]), sequence([14, 15], [IGNORED, 16])]
        );
    }
}
