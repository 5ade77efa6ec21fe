//! Builds a subgraph with its data, and runs it on the device as a host would.

use opdock_cpu::Cpu;
use opdock_sdk::ops::{Attrs, blocks};
use opdock_sdk::{
    Buffers, Cancel, DType, Device, Group, Node, Options, PackWeights, Plugin, Prepare, Result,
    Role, Subgraph, Tensor, TensorType, Usage,
};

type CpuDevice = <Cpu as Plugin>::Device;

/// How to run a graph.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    /// A cap: where the processor lacks the level, a lower one runs.
    pub level: &'static str,
    pub threads: usize,
    /// Whether to pack constants and fuse nodes.
    pub optimise: bool,
}

/// The levels of this architecture.
pub const LEVELS: &[&str] = if cfg!(target_arch = "x86_64") {
    &["portable", "avx2", "avx-vnni", "avx512", "avx512-bf16", "amx"]
} else if cfg!(target_arch = "aarch64") {
    &["portable", "neon"]
} else {
    &["portable"]
};

/// Nodes, and the bytes of each storage.
#[derive(Default)]
pub struct Graph {
    nodes: Vec<Node>,
    storages: Vec<(Tensor, Vec<u8>)>,
    seed: u64,
}

impl Graph {
    fn random(&mut self) -> u32 {
        self.seed = self.seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.seed >> 32) as u32
    }

    pub fn tensor(&mut self, role: Role, dtype: DType, shape: &[usize], bytes: &[u8]) -> Tensor {
        let ty = TensorType::new(dtype, shape);
        let tensor = Tensor { role, ..Tensor::dense(ty, self.storages.len() as u32) };
        self.storages.push((tensor.clone(), bytes.to_vec()));
        tensor
    }

    pub fn ints(&mut self, shape: &[usize], values: &[i32]) -> Tensor {
        self.tensor(Role::Input, DType::I32, shape, bytemuck::cast_slice(values))
    }

    pub fn floats(&mut self, shape: &[usize], values: &[f32]) -> Tensor {
        self.tensor(Role::Input, DType::F32, shape, bytemuck::cast_slice(values))
    }

    /// Random values of about 1 at most, and what they are as f32.
    pub fn noise(&mut self, role: Role, dtype: DType, shape: &[usize]) -> (Tensor, Vec<f32>) {
        let mut values = vec![0.0; shape.iter().product()];
        let mut bytes = Vec::new();
        for block in values.chunks_mut(dtype.block_len()) {
            let value = self.random() as i32 as f32 / 2f32.powi(31);
            let (half, brain) = (half::f16::from_f32(value), half::bf16::from_f32(value));
            let (stored, exact) = match dtype {
                DType::F32 => (value.to_le_bytes().to_vec(), value),
                DType::F16 => (half.to_le_bytes().to_vec(), half.to_f32()),
                DType::BF16 => (brain.to_le_bytes().to_vec(), brain.to_f32()),
                _ => loop {
                    let stored: Vec<u8> =
                        (0..dtype.block_bytes()).map(|_| self.random() as u8).collect();
                    blocks::decode(dtype, &stored, block);
                    if block.iter().all(|value| value.abs() < 2.0)
                        && block.iter().any(|value| value.abs() > 0.05)
                    {
                        break (stored, block[0]);
                    }
                },
            };
            bytes.extend(stored);
            block[0] = exact;
        }
        (self.tensor(role, dtype, shape, &bytes), values)
    }

    /// Adds a node, and gives its first result.
    pub fn node(
        &mut self,
        op: &str,
        inputs: &[Option<&Tensor>],
        attrs: Attrs,
        role: Role,
    ) -> Tensor {
        let inputs: Vec<_> = inputs.iter().map(|input| input.cloned()).collect();
        let types = inputs.iter().map(|input| input.as_ref().map(|input| &input.ty));
        let results = opdock_sdk::Op::parse(op, types, &attrs).unwrap().infer().unwrap();
        let outputs: Vec<_> = results
            .iter()
            .map(|ty| self.tensor(role, ty.dtype, &ty.shape, &vec![0xff; ty.bytes()]))
            .collect();
        let first = outputs[0].clone();
        self.nodes.push(Node { op: op.into(), name: "tested".into(), inputs, outputs, attrs });
        first
    }

    /// Compiles the graph.
    pub fn compile(&self, setup: Setup) -> Compiled {
        let options = [("level", setup.level.to_owned()), ("threads", setup.threads.to_string())];
        let options =
            Options(options.into_iter().map(|(name, value)| (name.into(), value)).collect());
        let mut device = Cpu::load(&options).unwrap().open(0, &Options::default()).unwrap();
        let (mut buffers, mut placed) = (Buffers::default(), Vec::new());
        for (tensor, bytes) in &self.storages {
            let reads = |node: &&Node| node.tensors().any(|other| other.storage == tensor.storage);
            let consumers: Vec<_> = self.nodes.iter().filter(reads).cloned().collect();
            let packing = device
                .choose(tensor, &consumers)
                .filter(|_| setup.optimise && tensor.role == Role::Constant);
            let size = packing.map_or(bytes.len(), |packing| packing.bytes).max(1);
            let buffer = device.allocate(size, Usage::Work).unwrap();
            match packing {
                Some(_) => device.pack(tensor, &buffer, 0, bytes).unwrap(),
                None => device.write(&buffer, 0, bytes).unwrap(),
            }
            placed
                .push((buffers.insert(buffer, size), packing.map_or(0, |packing| packing.layout)));
        }
        let mut nodes = self.nodes.clone();
        for node in &mut nodes {
            for tensor in node.inputs.iter_mut().flatten().chain(&mut node.outputs) {
                (tensor.buffer, tensor.layout) = placed[tensor.storage as usize];
            }
        }
        let groups: Vec<Vec<usize>> = if setup.optimise {
            device.prepare(&nodes).unwrap().into_iter().map(|fusion| fusion.nodes).collect()
        } else {
            (0..nodes.len()).map(|node| vec![node]).collect()
        };
        let group = |members: &Vec<usize>| Group {
            nodes: members.iter().map(|&node| nodes[node].clone()).collect(),
            tag: 0,
            scratch: Default::default(),
        };
        let subgraph = Subgraph { groups: groups.iter().map(group).collect() };
        let executable = device.compile(&subgraph, &buffers, Cancel::never()).unwrap();
        Compiled { device, executable, buffers, subgraph }
    }

    /// Checks `out` at every level, with and without optimising, against `expected`, to within
    /// a normalised mean squared error. The number of threads may not change a bit of it.
    pub fn check(&self, case: &str, out: &Tensor, expected: &[f64], tolerance: f64) {
        for (&level, optimise) in LEVELS.iter().flat_map(|level| [(level, false), (level, true)]) {
            let results = [1, 5].map(|threads| {
                let mut compiled = self.compile(Setup { level, threads, optimise });
                compiled.run().unwrap();
                compiled.read(out)
            });
            let case = format!("{case} at {level}, optimised: {optimise}");
            assert_eq!(results[0].len(), expected.len(), "{case}");
            let errors =
                results[0].iter().zip(expected).map(|(&got, want)| (f64::from(got) - want).powi(2));
            let (error, power) =
                (errors.sum::<f64>(), expected.iter().map(|want| want * want).sum::<f64>());
            assert!(error <= tolerance * power, "{case}: the error is {:e}", error / power);
            assert!(results[0] == results[1], "{case}: it depends on the threads");
        }
    }
}

/// A graph on a device.
pub struct Compiled {
    device: CpuDevice,
    executable: <CpuDevice as Device>::Executable,
    buffers: Buffers<<CpuDevice as Device>::Buffer>,
    pub subgraph: Subgraph,
}

impl Compiled {
    pub fn run(&mut self) -> Result<()> {
        self.device.run(&mut self.executable, Cancel::never())
    }

    pub fn read(&mut self, tensor: &Tensor) -> Vec<f32> {
        let placed = self
            .subgraph
            .nodes()
            .flat_map(Node::tensors)
            .find(|other| other.storage == tensor.storage);
        let (buffer, mut values) =
            (self.buffers.get(placed.unwrap().buffer).unwrap(), vec![0.0; tensor.len()]);
        self.device.read(buffer, 0, bytemuck::cast_slice_mut(&mut values)).unwrap();
        values
    }
}

/// `tensor` with two axes exchanged.
pub fn swapped(tensor: &Tensor, a: usize, b: usize) -> Tensor {
    let mut swapped = tensor.clone();
    swapped.ty.shape.swap(a, b);
    swapped.strides.swap(a, b);
    swapped
}

pub fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}
