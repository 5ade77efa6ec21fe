//! A slow plugin for a few ops. It is right, until `--option faulty.fault=NAME` plants a [`Fault`].
#![forbid(unsafe_code)]

mod kernels;
mod memory;

use std::str::FromStr;

use kernels::{Kernel, Step};
use memory::Buffer;
use opdock_sdk::{Buffers, Cancel, Device, DeviceInfo, DeviceKind, Fusion, Heap, Matcher, Node};
use opdock_sdk::{
    OptionInfo, Options, Plugin, Precision, Prepare, Refusal, Result, Subgraph, Usage,
};

/// A mistake that real backends have made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fault {
    /// A product's batch i reads batch i mod n of its first input.
    ModuloBroadcast,
    /// An f16 input is read as if it were f32.
    F16ReadAsF32,
    /// An input is read as if it were dense.
    StridesIgnored,
    /// One byte is written after the output.
    WritePastEnd,
    /// The output's last value is not written.
    OutputUnwritten,
    /// `top_k` puts the later of equal values first.
    TopKTies,
    /// A product of f16 weights is right, unless it is past f16's range.
    F16Accumulator,
    /// A store to a 16-bit float rounds towards zero.
    TruncatingStore,
    /// A product over 4,096 terms or more drops the last.
    DroppedTerm,
    /// A fused `rms_norm` and `mul` write the first's values to both outputs, where both are read.
    FusedSecondOutput,
    /// They write the second's values to both.
    FusedFirstOutput,
    /// `get_rows` clamps a bad id, and says nothing.
    UncheckedIndex,
    /// A run waits for no write, so a replay computes from the inputs before.
    StaleInput,
    /// Results have only f16's precision.
    LowPrecision,
    /// Every allocation fails.
    NoMemory,
    /// The process aborts on a tensor of rank 2.
    Crash,
    /// A run never ends on a tensor of rank 2.
    Hang,
}

impl FromStr for Fault {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Ok(match name {
            "modulo-broadcast" => Self::ModuloBroadcast,
            "f16-read-as-f32" => Self::F16ReadAsF32,
            "strides-ignored" => Self::StridesIgnored,
            "write-past-end" => Self::WritePastEnd,
            "output-unwritten" => Self::OutputUnwritten,
            "top-k-ties" => Self::TopKTies,
            "f16-accumulator" => Self::F16Accumulator,
            "truncating-store" => Self::TruncatingStore,
            "dropped-term" => Self::DroppedTerm,
            "fused-second-output" => Self::FusedSecondOutput,
            "fused-first-output" => Self::FusedFirstOutput,
            "unchecked-index" => Self::UncheckedIndex,
            "stale-input" => Self::StaleInput,
            "low-precision" => Self::LowPrecision,
            "no-memory" => Self::NoMemory,
            "crash" => Self::Crash,
            "hang" => Self::Hang,
            _ => return Err("there is no such fault"),
        })
    }
}

/// Both the plugin and its one device.
#[derive(Clone, Copy)]
struct Faulty {
    fault: Option<Fault>,
    precision: Precision,
}

opdock_sdk::export!(Faulty: prepare);

impl Plugin for Faulty {
    const NAME: &'static str = "faulty";
    const VERSION: &'static str = env!("CARGO_PKG_VERSION");
    const OPTIONS: &'static [OptionInfo] = &[
        OptionInfo { name: "fault", help: "the fault to plant; none by default" },
        OptionInfo { name: "reduced", help: "on: claim only reduced precision" },
    ];

    type Device = Self;

    fn load(options: &Options) -> Result<Self> {
        let precision =
            if options.switch("reduced", false)? { Precision::Reduced } else { Precision::Full };
        Ok(Self { fault: options.parse("fault")?, precision })
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        const SIZE: usize = 1 << 26;
        let heap = Heap { size: SIZE, free: SIZE, is_host_ram: true };
        let mut info = DeviceInfo::new("planted faults", DeviceKind::Software, heap);
        info.driver.clear();
        info.buffers.alignment = 16;
        Ok(vec![info])
    }

    fn open(&self, _index: usize, _options: &Options) -> Result<Self> {
        Ok(*self)
    }
}

impl Device for Faulty {
    type Buffer = Buffer;
    type Kernel = Kernel;
    /// The steps of each group.
    type Executable = Vec<Vec<Step>>;

    fn allocate(&mut self, size: usize, _usage: Usage) -> Result<Buffer> {
        match self.fault {
            Some(Fault::NoMemory) => Err(opdock_sdk::Error::out_of_memory("none is left")),
            _ => Ok(Buffer::new(size)),
        }
    }

    fn write(&mut self, buffer: &Buffer, offset: usize, data: &[u8]) -> Result<()> {
        buffer.bytes()[offset..][..data.len()].copy_from_slice(data);
        Ok(())
    }

    fn read(&mut self, buffer: &Buffer, offset: usize, out: &mut [u8]) -> Result<()> {
        out.copy_from_slice(&buffer.bytes()[offset..][..out.len()]);
        Ok(())
    }

    fn select(&self, node: &Node) -> Result<Kernel, Refusal> {
        kernels::select(node)
    }

    fn precision(&self, _kernel: &Kernel) -> Precision {
        self.precision
    }

    fn compile(
        &mut self,
        subgraph: &Subgraph,
        buffers: &Buffers<Buffer>,
        _: Cancel,
    ) -> Result<Self::Executable> {
        let step = |node: &Node| Ok(Step::new(self.select(node)?, node, buffers, self.fault));
        subgraph.groups.iter().map(|group| group.nodes.iter().map(step).collect()).collect()
    }

    fn run(&mut self, groups: &mut Self::Executable, _: Cancel) -> Result<()> {
        for group in groups {
            group.iter_mut().try_for_each(Step::run)?;
            match (&group[..], self.fault) {
                ([norm, mul], Some(Fault::FusedSecondOutput)) if norm.output.is_read() => {
                    mul.output.store(&norm.output.load());
                }
                ([norm, mul], Some(Fault::FusedFirstOutput)) => {
                    norm.output.store(&mul.output.load())
                }
                _ => {}
            }
        }
        Ok(())
    }
}

impl Prepare for Faulty {
    /// Fuses `rms_norm` with a `mul` that is the only node to read it.
    fn prepare(&mut self, nodes: &[Node]) -> Result<Vec<Fusion>> {
        let mut matcher = Matcher::new(nodes);
        for norm in (0..nodes.len()).filter(|&node| nodes[node].op == "rms_norm") {
            if let &[mul] = matcher.readers(norm, 0)
                && nodes[mul].op == "mul"
            {
                matcher.fuse(Fusion::new([norm, mul], 1));
            }
        }
        Ok(matcher.finish())
    }
}
