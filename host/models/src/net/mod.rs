//! The pieces that architectures are made of, added to the graph of one step.

mod attention;
mod experts;

use opdock::{DType, Graph, State, Value};

use crate::config::Config;
use crate::error::{Error, Result};
use crate::weights::{Name, Weights};

/// The fixed sizes of one step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Bucket {
    /// Tokens fed, padding included.
    pub(crate) tokens: usize,
    /// Logits are wanted for one token, which [`Input::Row`] picks, and not for all.
    pub(crate) one_row: bool,
}

/// An i32 input of a step. `T` is the bucket's number of tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Input {
    /// `[T]`: the token ids.
    Tokens,
    /// `[T]`: each token's place in its sequence.
    Positions,
    /// `[T]`: the cache row that takes each token's key and value; −1 for padding.
    Slots,
    /// `[T, 2]`: the cache rows that each token sees, at most `window` of them.
    Ranges { window: usize },
    /// `[1]`: the token whose logits are wanted.
    Row,
}

/// The keys and values of past tokens: for each layer, two tensors `[rows, kv_heads · head_size]`.
pub(crate) struct Cache {
    /// Tokens in one sequence, and in all of them.
    pub(crate) length: usize,
    pub(crate) rows: usize,
    pub(crate) dtypes: [DType; 2],
    pub(crate) layers: Vec<[State; 2]>,
}

/// A step's graph under construction. Tensors are named as in GGUF, relative to the current layer.
pub(crate) struct Net<'a> {
    pub(crate) config: &'a Config,
    pub(crate) graph: Graph,
    /// The inputs that the pieces have asked for.
    pub(crate) inputs: Vec<(Input, Value)>,
    weights: &'a mut Weights,
    cache: &'a mut Cache,
    bucket: Bucket,
    layer: Option<usize>,
}

impl<'a> Net<'a> {
    pub(crate) fn new(
        config: &'a Config,
        weights: &'a mut Weights,
        cache: &'a mut Cache,
        bucket: Bucket,
    ) -> Self {
        Self {
            config,
            graph: Graph::new(),
            inputs: Vec::new(),
            weights,
            cache,
            bucket,
            layer: None,
        }
    }

    /// Moves to the next layer. After the last, leaves the layers and gives `false`.
    pub(crate) fn next_layer(&mut self) -> bool {
        self.layer = Some(self.layer.map_or(0, |layer| layer + 1))
            .filter(|&layer| layer < self.config.layers);
        self.graph.set_scope(&self.layer.map(|layer| format!("blk.{layer}")).unwrap_or_default());
        self.layer.is_some()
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
        let y = self.graph.named(part).mul_mat(matrix, x)?;
        self.add_bias(part, y)
    }

    /// down(glu(gate(x), up(x))).
    pub(crate) fn gated_feed_forward(
        &mut self,
        x: Value,
        glu: fn(&mut Graph, Value, Value) -> opdock::Result<Value>,
    ) -> Result<Value> {
        let gate = self.linear("ffn_gate", x, None)?;
        let up = self.linear("ffn_up", x, Some(self.row_len(gate)))?;
        let hidden = glu(self.graph.named("ffn_glu"), gate, up)?;
        self.linear("ffn_down", hidden, Some(self.config.width))
    }

    /// The product with the output matrix, or with the embeddings where the two are tied.
    pub(crate) fn logits(&mut self, x: Value) -> Result<Value> {
        let embeddings = self.weight("token_embd", &[None, Some(self.config.width)])?;
        let logits = if self.has("output", "weight") {
            self.linear("output", x, Some(self.shape(embeddings)[0]))?
        } else {
            self.graph.named("output").mul_mat(embeddings, x)?
        };
        let Some(cap) = self.config.logit_cap else { return Ok(logits) };
        let squashed = self.graph.scale(logits, cap.recip()).and_then(|x| self.graph.tanh(x))?;
        Ok(self.graph.scale(squashed, cap)?)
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
        Ok(self.graph.constant(&name.to_string(), constant))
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
        let tokens = self.bucket.tokens;
        let (name, shape) = match input {
            Input::Tokens => ("tokens", vec![tokens]),
            Input::Positions => ("positions", vec![tokens]),
            Input::Slots => ("slots", vec![tokens]),
            Input::Ranges { window: usize::MAX } => ("ranges", vec![tokens, 2]),
            Input::Ranges { .. } => ("window_ranges", vec![tokens, 2]),
            Input::Row => ("row", vec![1]),
        };
        let value = self.graph.input(name, DType::I32, shape);
        self.inputs.push((input, value));
        value
    }
}
