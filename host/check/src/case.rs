//! A case: a small graph, with a recipe for each tensor that it starts from.

use std::fmt;

use opdock_ops::{Attrs, Op, TensorType};

use crate::layout::Layout;
use crate::oracle::Array;
use crate::values::Values;

/// A tensor of a case: an index into [`Case::types`].
#[doc(hidden)]
pub type Id = usize;

/// How a tensor that no node computes reaches the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Input,
    /// A weight, which the plugin may pack.
    Constant,
    /// Updated in place.
    State,
}

/// A tensor that no node computes.
#[derive(Clone, Debug)]
pub(crate) struct Leaf {
    pub id: Id,
    pub role: Role,
    pub values: Values,
    pub layout: Layout,
}

/// One op of a case.
#[derive(Clone, Debug)]
#[doc(hidden)]
pub struct Node {
    /// The op's name.
    pub op: &'static str,
    /// One entry for each input that the op declares.
    pub inputs: Vec<Option<Id>>,
    /// The attributes that are not at their defaults.
    pub attrs: Attrs,
    /// The tensors that it computes.
    pub results: Vec<Id>,
}

impl Node {
    /// What the graph and the errors call it.
    pub(crate) fn name(&self) -> String {
        format!("t{}", self.results[0])
    }

    /// The typed op, with `operand` of each input.
    pub fn bind<T>(&self, mut operand: impl FnMut(Id) -> T) -> Op<T> {
        let inputs = self.inputs.iter().map(|input| input.map(&mut operand));
        Op::parse(self.op, inputs, &self.attrs).expect("the node was made from a typed op")
    }
}

/// One question for a device. It displays as its graph.
#[derive(Clone, Debug, Default)]
pub struct Case {
    /// The op under test, or the name of a pattern of several.
    pub group: &'static str,
    /// Its place in the group.
    pub number: usize,
    /// The type of every tensor.
    #[doc(hidden)]
    pub types: Vec<TensorType>,
    /// In running order.
    #[doc(hidden)]
    pub nodes: Vec<Node>,
    /// A plugin's own op, which the device runs in place of `nodes`, its decomposition.
    pub(crate) own: Option<Node>,
    pub(crate) leaves: Vec<Leaf>,
    /// The tensors that are read back and compared.
    pub(crate) outputs: Vec<Id>,
    /// Whether the values are integers so small that no permitted arithmetic rounds.
    pub(crate) exact: bool,
    pub(crate) seed: u64,
}

impl Case {
    /// What `--case` calls it, such as `mul_mat/17`.
    pub fn id(&self) -> String {
        format!("{}/{}", self.group, self.number)
    }

    /// Whether it is about `op`: alone, or as part of a pattern.
    pub fn tests(&self, op: &str) -> bool {
        self.group == op || self.device_nodes().iter().any(|node| node.op == op)
    }

    /// The nodes that the device runs.
    pub(crate) fn device_nodes(&self) -> &[Node] {
        self.own.as_ref().map_or(&self.nodes, std::slice::from_ref)
    }

    /// The tensors that no node computes. Each `draw` gives other values of the same kind.
    #[doc(hidden)]
    pub fn data(&self, draw: u64) -> Vec<(Id, Array)> {
        let mut rng = fastrand::Rng::with_seed(self.seed.wrapping_add(draw));
        let generate =
            |leaf: &Leaf| (leaf.id, leaf.values.generate(&self.types[leaf.id], &mut rng));
        self.leaves.iter().map(generate).collect()
    }

    /// The types of a node's results.
    #[doc(hidden)]
    pub fn result_types(&self, node: &Node) -> Vec<TensorType> {
        node.results.iter().map(|&id| self.types[id].clone()).collect()
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |ids: &[Id]| Vec::from_iter(ids.iter().map(|id| format!("t{id}"))).join(", ");
        for Leaf { id, role, values, layout } in &self.leaves {
            let role = match role {
                Role::Input => "",
                Role::Constant => "constant ",
                Role::State => "state ",
            };
            write!(f, "t{id} = {role}{} {values}{layout}; ", self.types[*id])?;
        }
        for Node { op, inputs, attrs, results } in self.device_nodes() {
            let inputs = inputs.iter().map(|input| input.map_or("-".into(), |id| list(&[id])));
            let attrs = attrs.iter().map(|(name, value)| format!("{name}: {value}"));
            let arguments = Vec::from_iter(inputs.chain(attrs)).join(", ");
            write!(f, "{} = {op}({arguments}); ", list(results))?;
        }
        write!(f, "read {}{}", list(&self.outputs), if self.exact { " exactly" } else { "" })
    }
}
