//! The ops that a plugin declares through the `op_schema` extension.

use std::fmt;
use std::sync::{Arc, Mutex};

use opdock_ops::{Attr, AttrKind, Attrs, DType, OpError, Schema, TensorType};
use opdock_sdk::{Node, OpInfo, Step, Tensor};

use super::backend::Backend;
use crate::error::invalid;
use crate::file::Operands;
use crate::{Graph, Result, Value, lock};

/// An op that a plugin adds to the standard ones. A graph from [`Registry::graph`](super::Registry::graph)
/// takes it by name.
#[derive(Clone)]
pub struct OwnOp {
    declared: Arc<Declared>,
    backend: Arc<dyn Backend>,
}

struct Declared {
    info: OpInfo,
    schema: &'static Schema,
}

impl fmt::Debug for OwnOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.schema().name)
    }
}

impl Declared {
    /// A schema is never freed, so equal declarations share one, however often they are loaded.
    fn of(info: OpInfo) -> Result<Arc<Self>, String> {
        static KNOWN: Mutex<Vec<Arc<Declared>>> = Mutex::new(Vec::new());

        let name = &info.name;
        let are_names = |(vendor, op)| super::is_name(vendor) && super::is_name(op);
        if !name.split_once('.').is_some_and(are_names) {
            return Err(format!("its op {name:?} is not named vendor.name, in lower case"));
        }
        let mut known = lock(&KNOWN);
        // By their text, since a default may be NaN.
        let text = format!("{info:?}");
        let is_same =
            |other: &&Arc<Self>| other.info.name == *name && format!("{:?}", other.info) == text;
        if let Some(same) = known.iter().find(is_same) {
            return Ok(same.clone());
        }
        let inputs = info.inputs.iter().map(|(name, optional)| (&**name, *optional));
        let attrs =
            info.attrs.iter().map(|(name, like, required)| (&**name, like.kind(), *required));
        let schema = Schema::own(name, &info.meaning, inputs, attrs);
        known.push(Arc::new(Self { info, schema }));
        Ok(known[known.len() - 1].clone())
    }
}

impl OwnOp {
    /// The ops of a plugin; else why it is of no use.
    pub(super) fn all_of(backend: &Arc<dyn Backend>) -> Result<Vec<Self>, String> {
        let op = |info: &OpInfo| {
            Ok(Self { declared: Declared::of(info.clone())?, backend: backend.clone() })
        };
        backend.manifest().own_ops.iter().map(op).collect()
    }

    /// The op with this name; `None` for a name that only a standard op can have.
    pub(crate) fn find<'a>(ops: &'a [Self], name: &str) -> Result<Option<&'a Self>, OpError> {
        if !name.contains('.') {
            return Ok(None);
        }
        Schema::find_among(name, ops.iter().map(Self::schema))?;
        Ok(ops.iter().find(|op| op.schema().name == name))
    }

    /// Whether the other has its name, but takes other nodes or means another thing by them.
    pub(super) fn clashes_with(&self, other: &Self) -> bool {
        let [ours, theirs] = [self, other].map(|op| &op.declared.info);
        let signature = |info: &OpInfo| format!("{:?} {:?}", info.inputs, info.attrs);
        ours.name == theirs.name && signature(ours) != signature(theirs)
    }

    /// Its declaration.
    pub fn schema(&self) -> &'static Schema {
        self.declared.schema
    }

    /// Nodes of it to try: its plugin's examples, or else those of a few shapes and dtypes that its
    /// shape rule takes, with all inputs alike.
    #[doc(hidden)]
    pub fn examples(&self) -> Result<Vec<Operands>> {
        const SHAPES: [&[usize]; 6] = [&[4, 256], &[1], &[37], &[3, 5, 33], &[2, 3, 8, 8], &[0, 4]];

        let Declared { info, schema } = &*self.declared;
        let given = |text: &String| {
            let example = Operands::parse(schema, text).and_then(|example| {
                self.validate(&example.inputs, &example.attrs)?;
                Ok(example)
            });
            example.map_err(|cause| invalid!("{}: its example {text:?}: {cause}", schema.name))
        };
        if !info.examples.is_empty() {
            return info.examples.iter().map(given).collect();
        }
        let required = info.attrs.iter().filter(|(_, _, required)| *required);
        let attrs: Attrs = required.map(|(name, like, _)| (name, like.clone())).collect();
        let dtypes = [DType::F32, DType::F16, DType::BF16, DType::I32].into_iter();
        let types = dtypes.flat_map(|dtype| SHAPES.map(|shape| TensorType::new(dtype, shape)));
        let alike =
            |ty| Operands { inputs: vec![Some(ty); schema.inputs.len()], attrs: attrs.clone() };
        Ok(types
            .map(alike)
            .filter(|node| self.validate(&node.inputs, &node.attrs).is_ok())
            .collect())
    }

    /// Adds to `graph` the standard ops that compute a node of this op, and gives their results.
    /// `None` if its plugin does not say which those are.
    pub fn decompose(
        &self,
        graph: &mut Graph,
        inputs: &[Option<Value>],
        attrs: &Attrs,
    ) -> Result<Option<Vec<Value>>> {
        let types = inputs.iter().map(|input| input.map(|x| graph.ty(x).cloned()).transpose());
        let (node, results) = self.validate(&types.collect::<Result<Vec<_>>>()?, attrs)?;
        let wrong =
            |cause: &dyn fmt::Display| invalid!("the decomposition of {}: {cause}", node.op);
        let Some(steps) = self.backend.decompose(&node).map_err(|error| wrong(&error))? else {
            return Ok(None);
        };
        let mut values = inputs.to_vec();
        values.resize(node.inputs.len(), None);
        for step in steps {
            let earlier = |&number: &u32| match values.get(number as usize) {
                None if number != Step::ABSENT => {
                    Err(wrong(&format_args!("there is no value {number} yet")))
                }
                value => Ok(value.copied().flatten()),
            };
            let operands = step.inputs.iter().map(earlier).collect::<Result<Vec<_>>>()?;
            Schema::find(&step.op).map_err(|cause| wrong(&cause))?;
            graph.node(&step.op, &operands, &step.attrs).map_err(|cause| wrong(&cause))?;
            values.extend(graph.nodes()[graph.nodes().len() - 1].outputs.iter().copied().map(Some));
        }
        let last = Vec::from_iter(
            values[values.len().saturating_sub(results.len())..].iter().flatten().copied(),
        );
        if !last.iter().map(|&value| graph.ty(value).ok()).eq(results.iter().map(Some)) {
            return Err(wrong(&"its last values do not have the types that the shape rule gives"));
        }
        Ok(Some(last))
    }

    /// The node with dense inputs, its attributes in their canonical form and no outputs yet; and
    /// its results' types.
    pub(crate) fn validate(
        &self,
        inputs: &[Option<TensorType>],
        attrs: &Attrs,
    ) -> Result<(Node, Vec<TensorType>), OpError> {
        let schema = self.schema();
        schema.admit(inputs.len(), attrs)?;
        let inputs = schema.inputs.iter().zip(0..).map(|(declared, at)| {
            match inputs.get(at as usize).cloned().flatten() {
                None if !declared.optional => {
                    Err(OpError::new(format!("the input `{}` is missing", declared.name)))
                }
                ty => Ok(ty.map(|ty| Tensor::dense(ty, at))),
            }
        });
        let node = Node {
            op: schema.name.to_owned(),
            name: schema.name.to_owned(),
            inputs: inputs.collect::<Result<_, _>>()?,
            outputs: Vec::new(),
            attrs: self.canonical(attrs)?,
        };
        let results = self.backend.infer(&node).map_err(|error| OpError::new(error.message))?;
        if results.is_empty() {
            return Err(OpError::new("its shape rule gave no result"));
        }
        results.iter().try_for_each(TensorType::validate)?;
        Ok((node, results))
    }

    /// The attributes as their declared kinds, without those at their defaults.
    fn canonical(&self, attrs: &Attrs) -> Result<Attrs, OpError> {
        let mut sent = Attrs::new();
        for (name, default, required) in &self.declared.info.attrs {
            let value = match (attrs.get(name), default.kind()) {
                (None, _) if *required => {
                    return Err(OpError::new(format!("the attribute `{name}` is required")));
                }
                (None, _) => continue,
                (Some(&Attr::Int(n)), AttrKind::Float) => Attr::Float(n as f64),
                // JSON has no numbers for "inf" and "nan".
                (Some(Attr::Text(text)), AttrKind::Float) => {
                    Attr::Float(text.parse().map_err(|_| {
                        OpError::new(format!("`{name}` is {text:?}: expected a number"))
                    })?)
                }
                (Some(value), kind) if value.kind() == kind => value.clone(),
                (Some(value), kind) => {
                    return Err(OpError::new(format!("`{name}` is {value}: expected {kind}")));
                }
            };
            if *required || value != *default {
                sent = sent.with(name, value);
            }
        }
        Ok(sent)
    }
}
