//! A plugin with twelve f32 ops and no extension. The host lowers everything else to those.

mod kernels;

use kernels::{Memory, Step};
use opdock_sdk::{Buffers, Cancel, Device, DeviceInfo, DeviceKind, Heap, Node, Options};
use opdock_sdk::{Plugin, Refusal, Result, Subgraph, Usage};

struct Twelve;

opdock_sdk::export!(Twelve);

impl Plugin for Twelve {
    const NAME: &'static str = "twelve";
    const VERSION: &'static str = "1";
    type Device = Self;

    fn load(_: &Options) -> Result<Self> {
        Ok(Self)
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        let heap = Heap { size: 4 << 30, free: 4 << 30, is_host_ram: true };
        let mut info = DeviceInfo::new("Twelve primitives", DeviceKind::Accelerator, heap);
        info.buffers.alignment = 8;
        info.buffers.max_size = 1 << 30;
        Ok(vec![info])
    }

    fn open(&self, _: usize, _: &Options) -> Result<Self> {
        Ok(Self)
    }
}

impl Device for Twelve {
    type Buffer = Memory;
    type Kernel = ();
    type Executable = Vec<Step>;

    fn allocate(&mut self, size: usize, _: Usage) -> Result<Memory> {
        Ok(Memory::zeros(size))
    }

    fn write(&mut self, buffer: &Memory, offset: usize, data: &[u8]) -> Result<()> {
        buffer.bytes()[offset..][..data.len()].copy_from_slice(data);
        Ok(())
    }

    fn read(&mut self, buffer: &Memory, offset: usize, out: &mut [u8]) -> Result<()> {
        out.copy_from_slice(&buffer.bytes()[offset..][..out.len()]);
        Ok(())
    }

    fn select(&self, node: &Node) -> Result<(), Refusal> {
        kernels::select(node)
    }

    fn compile(
        &mut self,
        subgraph: &Subgraph,
        buffers: &Buffers<Memory>,
        _: Cancel,
    ) -> Result<Vec<Step>> {
        subgraph.nodes().map(|node| Step::new(node, |id| buffers.get(id).cloned())).collect()
    }

    fn run(&mut self, steps: &mut Vec<Step>, cancel: Cancel) -> Result<()> {
        steps.iter().try_for_each(|step| cancel.check().and_then(|()| step.run()))
    }
}
