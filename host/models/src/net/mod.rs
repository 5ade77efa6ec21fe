//! The pieces that architectures are made of, added to the graph of one step.

mod attention;
mod delta_net;
mod feed_forward;
mod input;
mod tuning;

use opdock::{DType, Graph, State, Value};

pub(crate) use self::input::{Bucket, Input, Placed};
pub(crate) use self::tuning::{Trained, Tuning};
use crate::adapter::Adapter;
use crate::config::{Config, DeltaNet};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::weights::{Name, Weights};

/// How the names of the nodes that choose the likeliest tokens begin.
pub(crate) const SAMPLING: &str = "sample.";

/// What a model remembers of past tokens.
pub(crate) struct Cache {
    /// Tokens in one sequence.
    pub(crate) length: usize,
    pub(crate) sequences: usize,
    pub(crate) dtypes: [DType; 2],
    /// For attention, the keys and the values, each `[rows, kv_heads · head_size]`. For a delta net,
    /// each sequence's last inputs to the convolution, and its state.
    pub(crate) layers: Vec<[State; 2]>,
}

impl Cache {
    /// Tokens in all the sequences.
    pub(crate) fn rows(&self) -> usize {
        self.length * self.sequences
    }
}

/// A step's graph under construction. Tensors are named as in GGUF, relative to the current layer.
pub(crate) struct Net<'a> {
    pub(crate) config: &'a Config,
    pub(crate) graph: Graph,
    /// The inputs that the pieces have asked for.
    pub(crate) inputs: Vec<(Input, Value)>,
    /// The matrices that `linear` has used.
    pub(crate) linears: Vec<Name>,
    /// The number of nodes before each layer, and before what follows the last.
    pub(crate) layer_starts: Vec<usize>,
    /// In training, the sequences are whole, and the cache gives only its sizes and dtypes.
    pub(crate) tuning: Option<Tuning>,
    adapter: &'a Adapter,
    weights: &'a mut Weights,
    cache: &'a mut Cache,
    bucket: Bucket,
    layer: Option<usize>,
}

impl<'a> Net<'a> {
    pub(crate) fn new(
        model: &'a Model,
        weights: &'a mut Weights,
        cache: &'a mut Cache,
        bucket: Bucket,
    ) -> Self {
        Self {
            config: model.config(),
            graph: Graph::new(),
            inputs: Vec::new(),
            linears: Vec::new(),
            layer_starts: Vec::new(),
            tuning: None,
            adapter: &model.adapter,
            weights,
            cache,
            bucket,
            layer: None,
        }
    }

    /// Moves to the next layer. After the last, leaves the layers and gives `false`.
    pub(crate) fn next_layer(&mut self) -> bool {
        self.layer_starts.push(self.graph.nodes().len());
        self.layer = Some(self.layer.map_or(0, |layer| layer + 1))
            .filter(|&layer| layer < self.config.layers);
        self.graph.set_scope(&self.layer.map(|layer| format!("blk.{layer}")).unwrap_or_default());
        self.layer.is_some()
    }

    /// The sizes of the current layer's delta net, if it has one in place of attention.
    pub(crate) fn delta_net_sizes(&self) -> Option<&'a DeltaNet> {
        self.config.delta_net.as_ref().filter(|sizes| sizes.layers.has(self.layer))
    }

    /// The tokens' embeddings, `[T, width]`.
    pub(crate) fn embed(&mut self) -> Result<Value> {
        let table = self.weight("token_embd", &[None, Some(self.config.width)])?;
        let tokens = self.input(Input::Tokens);
        Ok(self.graph.named("token_embd").get_rows(table, tokens)?)
    }

    /// The learned embeddings of the tokens' positions, `[T, width]`.
    pub(crate) fn embed_positions(&mut self) -> Result<Value> {
        let table = self.weight("position_embd", &[None, Some(self.config.width)])?;
        let (learned, context) = (self.shape(table)[0], self.cache.length);
        if context > learned {
            return Err(Error::Invalid(format!(
                "the model has {learned} positions, too few for a context of {context}"
            )));
        }
        let positions = self.input(Input::Positions);
        Ok(self.graph.named("position_embd").get_rows(table, positions)?)
    }

    /// RMS norm over the last axis, with the gain `part`.
    pub(crate) fn rms_normalise(&mut self, part: &'static str, x: Value) -> Result<Value> {
        let x = self.graph.named(part).rms_norm(x, self.config.eps)?;
        self.add_gain(part, x)
    }

    /// Layer norm over the last axis, with the gain and bias `part`.
    pub(crate) fn normalise(&mut self, part: &'static str, x: Value) -> Result<Value> {
        let x = self.graph.named(part).norm(x, self.config.eps)?;
        self.add_gain(part, x)
    }

    /// The product with the matrix `part`, which must have `outputs` rows if that is given, plus its
    /// bias if it has one.
    pub(crate) fn linear(
        &mut self,
        part: &'static str,
        x: Value,
        outputs: Option<usize>,
    ) -> Result<Value> {
        let matrix = self.weight(part, &[outputs, Some(self.row_len(x))])?;
        self.linears.push(Name { layer: self.layer, part, kind: "weight" });
        let y = self.product(part, matrix, x)?;
        self.add_bias(part, y)
    }

    /// The product with the output matrix, or with the embeddings where the two are tied.
    pub(crate) fn logits(&mut self, x: Value) -> Result<Value> {
        let embeddings = self.weight("token_embd", &[None, Some(self.config.width)])?;
        let logits = if self.has("output", "weight") {
            self.linear("output", x, Some(self.shape(embeddings)[0]))?
        } else {
            self.product("output", embeddings, x)?
        };
        let Some(cap) = self.config.logit_cap else { return Ok(logits) };
        let squashed = self.graph.scale(logits, cap.recip()).and_then(|x| self.graph.tanh(x))?;
        Ok(self.graph.scale(squashed, cap)?)
    }

    /// The logits that the step keeps of each row, and their tokens unless it keeps all.
    pub(crate) fn likeliest(&mut self, logits: Value) -> Result<(Value, Option<Value>)> {
        let (rows, k) = (self.shape(logits)[0] as i64, self.bucket.top_k);
        if !(1..self.row_len(logits)).contains(&k) {
            return Ok((logits, None));
        }
        let ids = self.graph.named(format!("{SAMPLING}ids")).top_k(logits, k)?;
        let table = self.graph.reshape(logits, vec![rows, -1, 1])?;
        Ok((self.graph.named(format!("{SAMPLING}logits")).get_rows(table, ids)?, Some(ids)))
    }

    fn add_gain(&mut self, part: &'static str, x: Value) -> Result<Value> {
        let gain = self.weight(part, &[Some(self.row_len(x))])?;
        let x = self.graph.named(format!("{part}.mul")).mul(x, gain)?;
        self.add_bias(part, x)
    }

    fn add_bias(&mut self, part: &'static str, x: Value) -> Result<Value> {
        if !self.has(part, "bias") {
            return Ok(x);
        }
        let bias =
            self.tensor(Name { layer: self.layer, part, kind: "bias" }, &[Some(self.row_len(x))])?;
        Ok(self.graph.named(format!("{part}.add")).add(x, bias)?)
    }

    fn has(&self, part: &'static str, kind: &'static str) -> bool {
        self.weights.has(Name { layer: self.layer, part, kind })
    }

    fn weight(&mut self, part: &'static str, shape: &[Option<usize>]) -> Result<Value> {
        self.tensor(Name { layer: self.layer, part, kind: "weight" }, shape)
    }

    fn tensor(&mut self, name: Name, shape: &[Option<usize>]) -> Result<Value> {
        let constant = self.weights.get(name, shape)?;
        self.resident(Trained::Weight(name), constant)
    }

    /// The current layer's two states. They are made on first use, so that a layer count from a
    /// damaged file is never trusted for a size.
    fn layer_state(&mut self, states: [(&str, DType, &[usize]); 2]) -> Result<[Value; 2]> {
        if self.tuning.is_some() {
            let zeros =
                |(_, dtype, shape): (_, _, &[usize])| self.graph.fill(shape.into(), 0.0, dtype);
            let [first, second] = states.map(zeros);
            return Ok([first?, second?]);
        }
        let layer = self.layer.unwrap_or_default();
        if layer == self.cache.layers.len() {
            let [first, second] = states.map(|(_, dtype, shape)| State::zeros(dtype, shape));
            self.cache.layers.push([first?, second?]);
        }
        let name = |index: usize| format!("blk.{layer}.{}", states[index].0);
        Ok([0, 1].map(|index| self.graph.state(&name(index), &self.cache.layers[layer][index])))
    }

    /// `[T, …]` as `[T, heads, size]`.
    fn split_heads(&mut self, x: Value, size: usize) -> Result<Value> {
        let rows = self.shape(x)[0] as i64;
        Ok(self.graph.reshape(x, vec![rows, -1, size as i64])?)
    }

    /// `[T, …]` as `[T, all its values]`.
    fn join_heads(&mut self, x: Value) -> Result<Value> {
        Ok(self.graph.reshape(x, vec![self.bucket.tokens as i64, -1])?)
    }

    fn shape(&self, x: Value) -> &[usize] {
        &self.graph.ty(x).expect("every value here is of this graph").shape
    }

    fn row_len(&self, x: Value) -> usize {
        self.shape(x).last().copied().unwrap_or(1)
    }

    fn input(&mut self, input: Input) -> Value {
        if let Some(&(_, value)) = self.inputs.iter().find(|(other, _)| *other == input) {
            return value;
        }
        let (name, shape) = input.describe(self.bucket);
        let value = self.graph.input(name, DType::I32, shape);
        self.inputs.push((input, value));
        value
    }
}
