//! The opdock plugin `template`: the standard op `relu`, and its own op `template.axpy`.

use std::sync::{Arc, Mutex, MutexGuard};

use opdock_sdk::ops::Attr;
use opdock_sdk::*;

/// The plugin, and its one device. Real ones would hold a driver and a queue.
struct Backend;

export!(Backend: op_schema);

const AXPY: &str = "template.axpy";

impl Plugin for Backend {
    const NAME: &'static str = "template";
    const VERSION: &'static str = env!("CARGO_PKG_VERSION");
    type Device = Self;

    fn load(_: &Options) -> Result<Self> {
        Ok(Self)
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        let heap = Heap { size: 4 << 30, free: 4 << 30, is_host_ram: true };
        Ok(vec![DeviceInfo::new("Plain loops", DeviceKind::Accelerator, heap)])
    }

    fn open(&self, _: usize, _: &Options) -> Result<Self> {
        Ok(Self)
    }
}

impl OwnOps for Backend {
    fn ops() -> Vec<OpInfo> {
        let axpy = OpInfo::new(AXPY, "a·x + y", &["x", "y"]).attr("a", 1.0);
        vec![axpy.example("f32[4,256] f32[4,256] a=-2.5").example("f32[37] f32[37]")]
    }

    fn infer(node: &Node) -> Result<Vec<TensorType>> {
        match &node.inputs[..] {
            [Some(x), Some(y)] if x.ty == y.ty && x.dtype.is_float() => Ok(vec![x.ty.clone()]),
            _ => Err(Error::invalid("x and y must be floats of one dtype and shape")),
        }
    }

    fn decompose(node: &Node) -> Option<Vec<Step>> {
        Some(vec![Step::new("scale", [0]).with("scale", factor(node)), Step::new("add", [2, 1])])
    }
}

/// The attribute `a`, which is not sent at its default.
fn factor(node: &Node) -> f32 {
    if let Some(&Attr::Float(a)) = node.attrs.get("a") { a as f32 } else { 1.0 }
}

/// The device's memory.
type Memory = Arc<Mutex<Vec<u8>>>;

fn bytes(memory: &Memory) -> MutexGuard<'_, Vec<u8>> {
    memory.lock().expect("no kernel has panicked")
}

/// One result, from the first and the last input's values at its place.
type Kernel = Box<dyn Fn(f32, f32) -> f32 + Send>;

/// A node's kernel; and its inputs, then its output, each with its memory.
type Launch = (Kernel, Vec<(Memory, Tensor)>);

impl Device for Backend {
    type Buffer = Memory;
    type Kernel = Kernel;
    type Executable = Vec<Launch>;

    fn allocate(&mut self, size: usize, _: Usage) -> Result<Memory> {
        let mut zeros = Vec::new();
        zeros.try_reserve_exact(size).map_err(Error::out_of_memory)?;
        zeros.resize(size, 0);
        Ok(Arc::new(zeros.into()))
    }

    fn write(&mut self, buffer: &Memory, offset: usize, data: &[u8]) -> Result<()> {
        bytes(buffer)[offset..][..data.len()].copy_from_slice(data);
        Ok(())
    }

    fn read(&mut self, buffer: &Memory, offset: usize, out: &mut [u8]) -> Result<()> {
        out.copy_from_slice(&bytes(buffer)[offset..][..out.len()]);
        Ok(())
    }

    /// This answers `supports_op` too, so what the plugin claims is what it compiles.
    fn select(&self, node: &Node) -> Result<Kernel, Refusal> {
        let kernel: Kernel = if node.op == AXPY {
            let a = factor(node);
            Box::new(move |x, y| a * x + y)
        } else if let Op::Unary { f: Unary::Relu, .. } = node.op()? {
            Box::new(|x, _| if x < 0.0 { 0.0 } else { x })
        } else {
            return Err(Refusal::NoKernel);
        };
        match node.tensors().find(|x| x.dtype != DType::F32 || !x.is_contiguous()) {
            Some(x) if x.dtype != DType::F32 => Err(Refusal::DType(x.dtype)),
            // The host then has another device make a dense copy.
            Some(_) => Err(Refusal::Strides),
            None => Ok(kernel),
        }
    }

    fn compile(
        &mut self,
        work: &Subgraph,
        all: &Buffers<Memory>,
        _: Cancel,
    ) -> Result<Vec<Launch>> {
        let bind = |x: &Tensor| (all.get(x.buffer).cloned().unwrap_or_default(), x.clone());
        let launch = |node| Ok((self.select(node)?, node.tensors().map(bind).collect()));
        work.nodes().map(launch).collect()
    }

    fn run(&mut self, launches: &mut Vec<Launch>, cancel: Cancel) -> Result<()> {
        let floats = |(memory, x): &(Memory, Tensor)| -> Vec<f32> {
            let bytes = bytes(memory);
            bytes[x.byte_range()].as_chunks().0.iter().map(|&x| f32::from_le_bytes(x)).collect()
        };
        for (kernel, operands) in launches {
            cancel.check()?;
            let [inputs @ .., (memory, out)] = &operands[..] else { continue };
            let pairs = floats(&inputs[0]).into_iter().zip(floats(&inputs[inputs.len() - 1]));
            let results = Vec::from_iter(pairs.flat_map(|(x, y)| kernel(x, y).to_le_bytes()));
            self.write(memory, out.offset, &results)?;
        }
        Ok(())
    }
}
