//! Graph files: a graph as JSON. docs/graphs.md describes the format.

mod operands;
mod order;
mod outline;
mod parse;
mod write;

use std::collections::HashMap;
use std::io::Read;
use std::path::Path;
use std::str::FromStr;

use opdock_ops::{Attrs, OpError, TensorType, nearest};

pub use self::operands::Operands;
#[doc(hidden)]
pub use self::outline::check_outline;
pub use self::write::write;
use crate::error::invalid;
use crate::{Array, Error, Graph, Result, State, Value};

const MAX_BYTES: u64 = 64 << 20;
const MAX_JSON_VALUES: usize = 1 << 21;

/// A parsed graph file, whose nodes are in an order in which they can run.
#[derive(Clone, Debug)]
pub struct GraphFile {
    inputs: Vec<FileInput>,
    nodes: Vec<FileNode>,
    outputs: Vec<String>,
}

/// A tensor that a graph file declares and does not compute.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FileInput {
    /// Its name.
    pub name: String,
    /// Its dtype and shape.
    pub ty: TensorType,
    /// How long its values last.
    pub role: Role,
}

/// How long an input's values last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// They are given for each run.
    Input,
    /// They never change.
    Constant,
    /// Runs update them in place.
    State,
}

#[derive(Clone, Debug)]
struct FileNode {
    name: String,
    op: String,
    inputs: Vec<Option<String>>,
    attrs: Attrs,
    device: Option<String>,
}

/// The graph of a [`GraphFile`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BuiltGraph {
    /// The graph.
    pub graph: Graph,
    /// A value for each of [`GraphFile::inputs`].
    pub inputs: Vec<Value>,
    /// A value for each of [`GraphFile::outputs`].
    pub outputs: Vec<Value>,
}

impl GraphFile {
    /// Reads and parses a file. Errors do not repeat its path.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let unreadable = |error: std::io::Error| invalid!("{error}");
        let (file, mut bytes) = (std::fs::File::open(path).map_err(unreadable)?, Vec::new());
        check_size(file.metadata().map_err(unreadable)?.len())?;
        // A pipe has no size until it is read.
        check_size(file.take(MAX_BYTES + 1).read_to_end(&mut bytes).map_err(unreadable)? as u64)?;
        str::from_utf8(&bytes)
            .map_err(|_| invalid!("not UTF-8 text; a graph file is JSON, saved as UTF-8"))?
            .parse()
    }

    /// The declared tensors, in the file's order.
    pub fn inputs(&self) -> &[FileInput] {
        &self.inputs
    }

    /// The names of the results.
    pub fn outputs(&self) -> &[String] {
        &self.outputs
    }

    /// Adds the file's tensors and nodes to `graph`, which is [`Registry::graph`](crate::Registry::graph)
    /// if they include a plugin's own op. `values` gives the contents of each constant and state.
    pub fn build(
        &self,
        mut graph: Graph,
        mut values: impl FnMut(&FileInput) -> Result<Array>,
    ) -> Result<BuiltGraph> {
        let mut named = HashMap::new();
        let mut inputs = Vec::new();
        for input @ FileInput { name, ty, role } in &self.inputs {
            let mut array = || match values(input)? {
                array if array.ty() == ty => Ok(array),
                array => {
                    Err(invalid!("the input {name:?} is {ty}, but its values are {}", array.ty()))
                }
            };
            let value = match role {
                Role::Input => graph.input(name, ty.dtype, ty.shape.clone()),
                Role::Constant => graph.constant(name, array()?),
                Role::State => graph.state(name, &State::new(array()?)),
            };
            named.insert(name.as_str(), value);
            inputs.push(value);
        }
        for node in &self.nodes {
            let operands = node
                .inputs
                .iter()
                .map(|name| name.as_ref().map(|name| look_up(&graph, &named, name)).transpose());
            let operands =
                operands.collect::<Result<Vec<_>>>().map_err(|cause| node.error(cause))?;
            let value = graph.named(&node.name).node(&node.op, &operands, &node.attrs)?;
            if let Some(device) = &node.device {
                graph.pin(value, device)?;
            }
            named.insert(&node.name, value);
        }
        let outputs = self.outputs.iter().map(|name| look_up(&graph, &named, name));
        let outputs =
            outputs.collect::<Result<_>>().map_err(|cause| invalid!("outputs: {cause}"))?;
        Ok(BuiltGraph { graph, inputs, outputs })
    }
}

impl FromStr for GraphFile {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        check_size(text.len() as u64)?;
        check_outline(text.as_bytes(), MAX_JSON_VALUES)?;
        let mut file = parse::file(text.trim_start_matches('\u{feff}'))?;
        file.nodes = order::sort(&file)?;
        Ok(file)
    }
}

impl FileNode {
    fn error(&self, cause: impl ToString) -> Error {
        Error::Node {
            op: self.op.clone(),
            name: self.name.clone(),
            cause: OpError::new(cause.to_string()),
        }
    }
}

fn check_size(len: u64) -> Result<()> {
    match len {
        ..=MAX_BYTES => Ok(()),
        _ => Err(invalid!("a graph file may have at most {} MiB", MAX_BYTES >> 20)),
    }
}

/// What `name` refers to, and which of its results: `name` itself if that is known, else `node.1`.
fn resolve<T: Copy>(known: &HashMap<&str, T>, name: &str) -> Result<(T, Option<usize>)> {
    let result = || {
        let (node, index) = name.rsplit_once('.')?;
        Some((*known.get(node)?, Some(index.parse().ok()?)))
    };
    known.get(name).map(|&whole| (whole, None)).or_else(result).ok_or_else(|| {
        // Comparing spellings is slow, so a large graph offers only the names that sort nearby.
        let mut names: Vec<_> = known.keys().copied().filter(|name| name.len() <= 128).collect();
        names.sort_unstable();
        let first = names.partition_point(|other| *other < name).saturating_sub(512);
        let names = names.into_iter().skip(first).take(1024);
        let hint = nearest(name, names)
            .map(|best| format!("; did you mean {best:?}?"))
            .unwrap_or_default();
        invalid!("no input or node is named {name:?}{hint}")
    })
}

fn look_up(graph: &Graph, named: &HashMap<&str, Value>, name: &str) -> Result<Value> {
    let (value, result) = resolve(named, name)?;
    result.map_or(Ok(value), |index| graph.result(value, index))
}
