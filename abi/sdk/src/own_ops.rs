//! The `op_schema` extension: ops that a plugin adds to the standard ones.

use crate::ops::{Attr, Attrs};
use crate::{Node, Result, TensorType};

/// Declares a plugin's own ops. They are then usable from graph files and from every API.
///
/// `infer` and `decompose` get a node with dense inputs, one for each that the op declares, and no
/// outputs. The host has checked its attributes' names and kinds.
pub trait OwnOps {
    /// The ops.
    fn ops() -> Vec<OpInfo>;

    /// The shape rule: the types of the node's results, or what is wrong with it.
    fn infer(node: &Node) -> Result<Vec<TensorType>>;

    /// The same computation in standard ops, against which `check` tests the op.
    fn decompose(_node: &Node) -> Option<Vec<Step>> {
        None
    }
}

/// The declaration of an own op.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct OpInfo {
    /// `vendor.name`: lower-case letters, digits, `-` and `_`, with one dot.
    pub name: String,
    /// One line: what it computes.
    pub meaning: String,
    /// Each input's name, and whether it may be left out.
    pub inputs: Vec<(String, bool)>,
    /// Each attribute's name, a value of its kind, and whether it must be given. If it need not,
    /// that value is its default.
    pub attrs: Vec<(String, Attr, bool)>,
    /// What `check` and `ops` try.
    pub examples: Vec<String>,
}

impl OpInfo {
    /// An op with these required inputs.
    pub fn new(name: &str, meaning: &str, inputs: &[&str]) -> Self {
        Self {
            name: name.to_owned(),
            meaning: meaning.to_owned(),
            inputs: inputs.iter().map(|&input| (input.to_owned(), false)).collect(),
            attrs: Vec::new(),
            examples: Vec::new(),
        }
    }

    /// Adds an input that may be left out.
    pub fn optional_input(mut self, name: &str) -> Self {
        self.inputs.push((name.to_owned(), true));
        self
    }

    /// Adds an attribute. At its default it is not sent.
    pub fn attr(mut self, name: &str, default: impl Into<Attr>) -> Self {
        self.attrs.push((name.to_owned(), default.into(), false));
        self
    }

    /// Adds an attribute that must be given, as a value of the same kind as `like`.
    pub fn required_attr(mut self, name: &str, like: impl Into<Attr>) -> Self {
        self.attrs.push((name.to_owned(), like.into(), true));
        self
    }

    /// Adds inputs and attributes for `check` and `ops` to try, as `opdock supports` takes them:
    /// `f32[4,256] f32[256] --attr scale=2`. With no example, they give all inputs one shape.
    pub fn example(mut self, example: &str) -> Self {
        self.examples.push(example.to_owned());
        self
    }
}

/// A standard op in a decomposition. Values are numbered from 0: the node's inputs, then each result
/// of each step. The last values are the node's results.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Step {
    /// The op's name.
    pub op: String,
    /// The numbers of earlier values, or [`Step::ABSENT`].
    pub inputs: Vec<u32>,
    /// Its attributes.
    pub attrs: Attrs,
}

impl Step {
    /// Leaves an optional input out.
    pub const ABSENT: u32 = u32::MAX;

    /// A step with no attributes.
    pub fn new(op: &str, inputs: impl Into<Vec<u32>>) -> Self {
        Self { op: op.to_owned(), inputs: inputs.into(), attrs: Attrs::new() }
    }

    /// Sets an attribute.
    pub fn with(self, name: &str, value: impl Into<Attr>) -> Self {
        Self { attrs: self.attrs.with(name, value), ..self }
    }
}
