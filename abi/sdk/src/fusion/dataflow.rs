//! Who reads and writes what, among a subgraph's nodes.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::{Node, Role, Tensor};

/// The dependencies among nodes, which are named by their indices.
pub struct Dataflow<'a> {
    nodes: &'a [Node],
    links: Vec<Links>,
    /// For each storage, the nodes that touch it.
    users: FxHashMap<u32, Nodes>,
}

/// Most lists of nodes are this short.
type Nodes = SmallVec<[usize; 2]>;

#[derive(Clone, Default)]
struct Links {
    /// For each input, the node that wrote it.
    producers: SmallVec<[Option<usize>; 2]>,
    /// For each result, the nodes that read it.
    readers: SmallVec<[Nodes; 1]>,
    predecessors: Nodes,
}

fn push_once(list: &mut Nodes, node: usize) {
    if list.last() != Some(&node) {
        list.push(node);
    }
}

impl<'a> Dataflow<'a> {
    /// Analyses nodes that are in a valid order.
    pub fn new(nodes: &'a [Node]) -> Self {
        let mut links = vec![Links::default(); nodes.len()];
        let mut users = FxHashMap::<u32, Nodes>::default();
        let mut writers = FxHashMap::<u32, (usize, usize)>::default();
        users.reserve(nodes.len());
        writers.reserve(nodes.len());
        for (index, node) in nodes.iter().enumerate() {
            for input in &node.inputs {
                let writer = input.as_ref().and_then(|input| writers.get(&input.storage)).copied();
                links[index].producers.push(writer.map(|(producer, _)| producer));
                if let Some((producer, result)) = writer {
                    push_once(&mut links[producer].readers[result], index);
                    links[index].predecessors.push(producer);
                }
            }
            for (result, output) in node.outputs.iter().enumerate() {
                // An update waits for everything that touched the old version.
                let since = writers.insert(output.storage, (index, result)).map_or(0, |(at, _)| at);
                let earlier = users.get(&output.storage).into_iter().flatten().rev();
                links[index]
                    .predecessors
                    .extend(earlier.copied().take_while(|&user| user >= since));
                links[index].readers.push(Nodes::new());
            }
            for tensor in node.tensors() {
                push_once(users.entry(tensor.storage).or_default(), index);
            }
        }
        Self { nodes, links, users }
    }

    /// The nodes.
    pub fn nodes(&self) -> &'a [Node] {
        self.nodes
    }

    /// The node that wrote the storage of this input, if it is in the subgraph.
    pub fn producer(&self, node: usize, input: usize) -> Option<usize> {
        *self.links[node].producers.get(input)?
    }

    /// The nodes that read this result or any view of it, in order.
    pub fn readers(&self, node: usize, result: usize) -> &[usize] {
        &self.links[node].readers[result]
    }

    /// The nodes that read or write any view or version of the tensor's storage, in order.
    pub fn users(&self, tensor: &Tensor) -> &[usize] {
        self.users.get(&tensor.storage).map_or(&[], Nodes::as_slice)
    }

    /// The nodes that must have run before this one.
    pub fn predecessors(&self, node: usize) -> &[usize] {
        &self.links[node].predecessors
    }

    /// Whether only `group` touches this tensor's storage, so that it may be elided.
    pub fn is_internal(&self, tensor: &Tensor, group: &[usize]) -> bool {
        tensor.role == Role::Intermediate
            && self.users(tensor).iter().all(|user| group.contains(user))
    }

    /// Every storage that `group` writes and that nothing else touches.
    pub fn internal_storages(&self, group: &[usize]) -> Vec<u32> {
        let outputs = group.iter().flat_map(|&node| &self.nodes[node].outputs);
        outputs
            .filter(|output| self.is_internal(output, group))
            .map(|output| output.storage)
            .collect()
    }

    /// The only node, here or elsewhere, that needs this node's first result, provided that it
    /// reads the result whole and in order (as it is, or reshaped).
    pub fn sole_reader(&self, node: usize) -> Option<usize> {
        let output = self.nodes[node].output();
        let &[reader] = self.readers(node, 0) else { return None };
        let inputs = self.nodes[reader].inputs.iter().flatten();
        let mut views = inputs.filter(|input| input.storage == output.storage);
        let whole = views.all(|view| view.is_reshape_of(output));
        (whole && output.role == Role::Intermediate).then_some(reader)
    }
}
