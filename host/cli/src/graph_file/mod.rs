//! A graph file with values for its inputs, as `exec`, `bench` and `plan` load it.

mod seeded;
pub mod tensor_file;

use std::path::Path;

use anyhow::{Context, Result};
use opdock::file::{BuiltGraph, FileInput, GraphFile, Role};
use opdock::{Array, Graph, Plan, Registry, Run, Value, Workspace};

use self::tensor_file::TensorFile;

pub struct Loaded {
    file: GraphFile,
    built: BuiltGraph,
    /// The inputs that are neither constants nor state.
    inputs: Vec<(Value, Array)>,
}

impl Loaded {
    /// With constants and state of zeros, and no other values: enough for a plan.
    pub fn blank(path: &Path, registry: &Registry) -> Result<Self> {
        let name = || path.display().to_string();
        let file = GraphFile::read(path).with_context(name)?;
        let zeros = |input: &FileInput| Array::zeros(input.ty.clone());
        let built = file.build(registry.graph(), zeros).with_context(name)?;
        Ok(Self { file, built, inputs: Vec::new() })
    }

    /// With seeded random values.
    pub fn seeded(path: &Path, registry: &Registry, seed: u64) -> Result<Self> {
        let blank = Self::blank(path, registry)?;
        let readers = seeded::readers(&blank.built.graph);
        blank.filled(|built, value, input| {
            // Each input has its own stream, so that the others and their order do not matter.
            let mix = |seed, byte| fastrand::Rng::with_seed(seed ^ u64::from(byte)).u64(..);
            let mut random = fastrand::Rng::with_seed(input.name.bytes().fold(mix(seed, 0), mix));
            seeded::array(&built.graph, &readers, value, &input.ty, &mut random)
        })
    }

    /// With the values in a safetensors file. State that it leaves out starts as zeros.
    pub fn with_inputs(path: &Path, registry: &Registry, inputs: &Path) -> Result<Self> {
        let blank = Self::blank(path, registry)?;
        let name = || inputs.display().to_string();
        let bytes = std::fs::read(inputs).with_context(name)?;
        let tensors = TensorFile::parse(&bytes).with_context(name)?;
        let values = |_: &_, _, input: &FileInput| match tensors.get(&input.name, &input.ty)? {
            Some(array) => Ok(array),
            None if input.role == Role::State => Ok(Array::zeros(input.ty.clone())?),
            None => anyhow::bail!("it has no tensor for the input {:?}", input.name),
        };
        blank.filled(values).with_context(name)
    }

    /// Builds the graph again, with what `values` gives for each input of the blank one.
    fn filled(
        self,
        mut values: impl FnMut(&BuiltGraph, Value, &FileInput) -> Result<Array>,
    ) -> Result<Self> {
        let Self { file, built: blank, .. } = self;
        let (mut given, mut resident) = (Vec::new(), Vec::new());
        for (index, input) in file.inputs().iter().enumerate() {
            let array = values(&blank, blank.inputs[index], input)?;
            if input.role == Role::Input {
                given.push((index, array))
            } else {
                resident.push(array)
            }
        }
        let mut resident = resident.into_iter();
        let next = |_: &_| Ok(resident.next().expect("one for each constant and state, in order"));
        let built = file.build(Graph::with_own_ops(blank.graph.own_ops().to_vec()), next)?;
        let inputs = given.into_iter().map(|(index, array)| (built.inputs[index], array)).collect();
        Ok(Self { file, built, inputs })
    }

    pub fn graph(&self) -> &Graph {
        &self.built.graph
    }

    pub fn inputs(&self) -> &[(Value, Array)] {
        &self.inputs
    }

    pub fn outputs(&self) -> &[Value] {
        &self.built.outputs
    }

    pub fn plan(&self, workspace: &Workspace) -> Result<Plan> {
        Ok(workspace.plan(&self.built.graph, self.built.outputs.iter().copied())?)
    }

    pub fn write_inputs(&self, run: &mut Run) -> Result<()> {
        Ok(self.inputs.iter().try_for_each(|(value, array)| run.write(*value, array))?)
    }

    pub fn read_outputs(&self, run: &mut Run) -> Result<Vec<(&str, Array)>> {
        run.finish()?;
        let outputs = self.file.outputs().iter().zip(&self.built.outputs);
        outputs.map(|(name, &value)| Ok((name.as_str(), run.get(value)?))).collect()
    }
}
