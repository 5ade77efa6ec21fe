//! An open device: its buffers, and compiling and replaying subgraphs.

use std::ptr::NonNull;
use std::sync::Arc;

use opdock_sdk::{
    Buffers, Cancel, Device, Error, Fusion, Group, HostMemory, Import, Node, PackWeights, Packing,
    Prepare, Refusal, Result, Subgraph, Tensor, Usage,
};

use crate::buffer::Buffer;
use crate::fuse;
use crate::kernels::mul_mat::packed;
use crate::pool::{BadIndex, Failure, Pool, Step};
use crate::program::{Program, Target};
use crate::select::select;
use crate::simd::Level;
use crate::view::Address;

/// The processor.
pub struct CpuDevice {
    target: Target,
    pool: Pool,
}

/// A flat list of steps.
pub struct Executable {
    steps: Arc<[Step]>,
    /// For each step, the node to blame for a bad index.
    names: Vec<String>,
    /// Scratch for groups that came with none, from a host that did not call `prepare`.
    _scratch: Vec<Buffer>,
}

impl CpuDevice {
    pub fn new(level: Level, threads: usize) -> Result<Self> {
        let pool = Pool::new(threads).map_err(|cause| {
            Error::out_of_memory(format!("cannot start {threads} threads: {cause}"))
        })?;
        Ok(Self { target: Target { level, threads }, pool })
    }

    /// Selects a group's kernels with their memory. Scratch that it lacks goes into `owned`.
    fn bind<'a>(
        &self,
        group: &Group,
        buffers: &'a Buffers<Buffer>,
        owned: &mut Vec<Buffer>,
    ) -> Result<Program<'a>> {
        let nodes: Vec<_> = group.nodes.iter().collect();
        let build = |mut program: Program<'a>| match fuse::select(&nodes, &mut program) {
            Ok(()) => Ok(program),
            Err(refusal) => Err(Error::unsupported(format!("{}: {refusal}", group.nodes[0]))),
        };
        let needed = build(Program::trial(self.target))?.shared_scratch;
        let scratch = match buffers.get(group.scratch.buffer) {
            Some(buffer) if group.scratch.size >= needed => buffer.at(group.scratch.offset),
            _ if needed == 0 => Address(std::ptr::null_mut()),
            _ => {
                owned.push(Buffer::new(needed)?);
                owned[owned.len() - 1].at(0)
            }
        };
        // SAFETY: the scratch has room. The executable keeps `owned`, and the host its buffers.
        build(unsafe { Program::bound(self.target, buffers, scratch) })
    }
}

impl Device for CpuDevice {
    type Buffer = Buffer;
    type Kernel = ();
    type Executable = Executable;

    fn allocate(&mut self, size: usize, _: Usage) -> Result<Buffer> {
        Buffer::new(size)
    }

    fn host_pointer(&self, buffer: &Buffer) -> Option<NonNull<u8>> {
        NonNull::new(buffer.at(0).0)
    }

    fn write(&mut self, buffer: &Buffer, offset: usize, data: &[u8]) -> Result<()> {
        // SAFETY: the SDK has checked the range, and no run is under way.
        unsafe { buffer.at(offset).0.copy_from(data.as_ptr(), data.len()) };
        Ok(())
    }

    fn read(&mut self, buffer: &Buffer, offset: usize, out: &mut [u8]) -> Result<()> {
        // SAFETY: the SDK has checked the range, and no run is under way.
        unsafe { buffer.at(offset).0.copy_to(out.as_mut_ptr(), out.len()) };
        Ok(())
    }

    fn select(&self, node: &Node) -> Result<(), Refusal> {
        select(node, &mut Program::trial(self.target))
    }

    fn compile(
        &mut self,
        subgraph: &Subgraph,
        buffers: &Buffers<Buffer>,
        cancel: Cancel,
    ) -> Result<Executable> {
        let (mut steps, mut names, mut owned) = (Vec::new(), Vec::new(), Vec::new());
        for group in &subgraph.groups {
            cancel.check()?;
            let program = self.bind(group, buffers, &mut owned)?;
            let bytes = program.thread_scratch;
            self.pool.reserve_scratch(bytes).map_err(|_| {
                Error::out_of_memory(format!(
                    "{}: cannot allocate {bytes} bytes for each thread",
                    group.nodes[0]
                ))
            })?;
            steps.extend(program.steps);
            // Any integer is a position, so a `rope` is never to blame.
            let takes_indices = |node: &&Node| {
                node.op != "rope" && node.inputs.iter().flatten().any(|input| input.dtype.is_int())
            };
            names.resize(
                steps.len(),
                group.nodes.iter().find(takes_indices).unwrap_or(&group.nodes[0]).to_string(),
            );
        }
        Ok(Executable { steps: steps.into(), names, _scratch: owned })
    }

    fn run(&mut self, executable: &mut Executable, cancel: Cancel) -> Result<()> {
        self.pool
            .run(&executable.steps, &|| cancel.is_set())
            .map_err(|failure| explain(failure, &executable.names))
    }
}

/// The error for a failed run of steps with these names. A panic goes on to the SDK.
fn explain(failure: Failure, names: &[String]) -> Error {
    match failure {
        Failure::Cancelled => Error::new(opdock_sdk::ErrorKind::Cancelled, "cancelled"),
        Failure::Panic(payload) => std::panic::resume_unwind(payload),
        Failure::BadIndex(step, BadIndex { index, extent }) => {
            let error = Error::bad_index(&names[step]);
            Error::new(error.kind, format!("{error} ({index}, for an axis of {extent})"))
        }
    }
}

impl Import for CpuDevice {
    unsafe fn import(&mut self, memory: HostMemory) -> Result<Buffer> {
        Ok(Buffer::imported(memory))
    }
}

impl Prepare for CpuDevice {
    fn prepare(&mut self, nodes: &[Node]) -> Result<Vec<Fusion>> {
        let mut groups = fuse::groups(nodes);
        for group in &mut groups {
            let mut trial = Program::trial(self.target);
            fuse::select(
                &group.nodes.iter().map(|&node| &nodes[node]).collect::<Vec<_>>(),
                &mut trial,
            )?;
            group.scratch = trial.shared_scratch;
        }
        Ok(groups)
    }
}

impl PackWeights for CpuDevice {
    fn choose(&self, constant: &Tensor, consumers: &[Node]) -> Option<Packing> {
        packed::choose(constant, consumers)
    }

    fn pack(
        &mut self,
        constant: &Tensor,
        buffer: &Buffer,
        first_row: usize,
        rows: &[u8],
    ) -> Result<()> {
        // SAFETY: the host made room as `choose` asked, and the step runs only here.
        let pack =
            unsafe { packed::Pack::new(constant, buffer.at(constant.offset), first_row, rows) };
        let mut program = Program::trial(self.target);
        program.push(pack);
        self.pool.run(&program.steps.into(), &|| false).map_err(|failure| explain(failure, &[]))
    }
}
