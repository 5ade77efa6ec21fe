//! A plugin with every extension, which panics in the call that a test chooses.
//!
//! It keeps a journal, with a line for each event: a call's name, `!call` for a panic there, and
//! `+thing` and `-thing` for what it makes and drops. A process may have one instance at a time.

#[path = "../../twelve/src/kernels.rs"]
mod kernels;

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Mutex;

use kernels::{Memory, Step};
use opdock_sdk::{Async, Buffers, Cancel, Cost, Device, DeviceInfo, DeviceKind, Error};
use opdock_sdk::{Fusion, Heap, HostImport, HostMemory, Import, Node, OpInfo, OptionInfo, Options};
use opdock_sdk::{OwnOps, PackWeights, Packing, Plugin, Precision, Prepare, Profile, ProfileMode};
use opdock_sdk::{Rates, Refusal, Result, Subgraph, Tensor, TensorType, Timing, Usage};

struct Plot {
    journal: File,
    calls: u64,
    panics: Range<u64>,
}

/// Not in the instance, since the functions of own ops have none.
static PLOT: Mutex<Option<Plot>> = Mutex::new(None);

fn note(sign: &str, name: &str) {
    if let Some(plot) = &mut *PLOT.lock().unwrap() {
        plot.journal.write_all(format!("{sign}{name}\n").as_bytes()).unwrap();
    }
}

fn enter(call: &str) {
    let panics = PLOT.lock().unwrap().as_mut().is_some_and(|plot| {
        plot.calls += 1;
        plot.panics.contains(&(plot.calls - 1))
    });
    note(if panics { "!" } else { "" }, call);
    assert!(!panics, "asked to panic in {call}");
}

/// A value whose life is in the journal.
struct Noted<T>(T, &'static str);

fn noted<T>(name: &'static str, value: T) -> Noted<T> {
    note("+", name);
    Noted(value, name)
}

impl<T> Drop for Noted<T> {
    fn drop(&mut self) {
        note("-", self.1);
    }
}

/// An instance or a device, and the name of the call that ends it.
struct Panicky(Noted<&'static str>);

impl Drop for Panicky {
    fn drop(&mut self) {
        enter(self.0.0);
    }
}

opdock_sdk::export!(Panicky: prepare, pack_weights, cost, host_import, r#async, profile, op_schema);

impl Plugin for Panicky {
    const NAME: &'static str = "panicky";
    const VERSION: &'static str = "1";
    const OPTIONS: &'static [OptionInfo] = &[
        OptionInfo { name: "journal", help: "the file for the journal" },
        OptionInfo { name: "from", help: "the number of the first call that panics, from 0" },
        OptionInfo { name: "to", help: "the number of the first that no longer does" },
    ];
    type Device = Self;

    fn load(options: &Options) -> Result<Self> {
        let number = |name| options.text(name).map_or(0, |text| text.parse().unwrap());
        let panics = number("from")..number("to");
        let journal = options.text("journal").map(|path| File::create(path).unwrap());
        *PLOT.lock().unwrap() = journal.map(|journal| Plot { journal, calls: 0, panics });
        enter("load");
        Ok(Self(noted("instance", "unload")))
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        enter("devices");
        let heap = Heap { size: 1 << 30, free: 1 << 30, is_host_ram: true };
        let mut info = DeviceInfo::new("Panicky", DeviceKind::Accelerator, heap);
        info.buffers.alignment = 8;
        info.buffers.max_size = 1 << 16;
        info.buffers.host_import = Some(HostImport { alignment: 8, file_mappings: true });
        Ok(vec![info])
    }

    fn open(&self, _: usize, _: &Options) -> Result<Self> {
        enter("open");
        Ok(Self(noted("device", "close")))
    }
}

/// Its packed layout is the plain one.
fn plain(node: &Node) -> Node {
    let mut node = node.clone();
    node.inputs.iter_mut().flatten().for_each(|input| input.layout = 0);
    node
}

impl Device for Panicky {
    type Buffer = Noted<Memory>;
    type Kernel = ();
    type Executable = Noted<Vec<Step>>;

    fn allocate(&mut self, size: usize, _: Usage) -> Result<Self::Buffer> {
        enter("allocate");
        Ok(noted("buffer", Memory::zeros(size)))
    }

    fn free(&mut self, _: Self::Buffer) {
        enter("free");
    }

    fn host_pointer(&self, _: &Self::Buffer) -> Option<NonNull<u8>> {
        enter("host_pointer");
        None
    }

    fn write(&mut self, buffer: &Self::Buffer, offset: usize, data: &[u8]) -> Result<()> {
        enter("write");
        buffer.0.bytes()[offset..][..data.len()].copy_from_slice(data);
        Ok(())
    }

    fn read(&mut self, buffer: &Self::Buffer, offset: usize, out: &mut [u8]) -> Result<()> {
        enter("read");
        out.copy_from_slice(&buffer.0.bytes()[offset..][..out.len()]);
        Ok(())
    }

    fn select(&self, node: &Node) -> Result<(), Refusal> {
        enter("select");
        kernels::select(&plain(node))
    }

    fn precision(&self, (): &()) -> Precision {
        enter("precision");
        Precision::Full
    }

    fn compile(
        &mut self,
        subgraph: &Subgraph,
        buffers: &Buffers<Self::Buffer>,
        _: Cancel,
    ) -> Result<Self::Executable> {
        enter("compile");
        let step = |node| Step::new(&plain(node), |id| Some(buffers.get(id)?.0.clone()));
        Ok(noted("executable", subgraph.nodes().map(step).collect::<Result<_>>()?))
    }

    fn run(&mut self, steps: &mut Self::Executable, _: Cancel) -> Result<()> {
        enter("run");
        steps.0.iter().try_for_each(Step::run)
    }

    fn wait(&mut self, _: &mut Self::Executable) -> Result<()> {
        enter("wait");
        Ok(())
    }

    fn release(&mut self, _: Self::Executable) {
        enter("release");
    }
}

impl Prepare for Panicky {
    fn prepare(&mut self, nodes: &[Node]) -> Result<Vec<Fusion>> {
        enter("prepare");
        Ok((0..nodes.len()).map(|node| Fusion::new([node], 0)).collect())
    }
}

impl PackWeights for Panicky {
    fn choose(&self, constant: &Tensor, _: &[Node]) -> Option<Packing> {
        enter("choose");
        let packing = Packing { layout: 1, bytes: constant.bytes(), row_granule: 1 };
        (constant.rank() == 2).then_some(packing)
    }

    fn pack(
        &mut self,
        constant: &Tensor,
        buffer: &Self::Buffer,
        first_row: usize,
        rows: &[u8],
    ) -> Result<()> {
        enter("pack");
        let offset = constant.offset + first_row * constant.strides[0];
        buffer.0.bytes()[offset..][..rows.len()].copy_from_slice(rows);
        Ok(())
    }
}

impl Cost for Panicky {
    fn rates(&self) -> Option<Rates> {
        enter("rates");
        Some(Rates {
            run_seconds: 1e-6,
            node_seconds: 1e-6,
            bytes_per_second: 1e9,
            flops: 1e9,
            copy_seconds: 1e-6,
            copy_bytes_per_second: 1e9,
        })
    }

    fn seconds(&self, _: &Node) -> Option<f64> {
        enter("seconds");
        Some(1e-6)
    }
}

impl Import for Panicky {
    /// Memory that never changes can be copied.
    unsafe fn import(&mut self, memory: HostMemory) -> Result<Self::Buffer> {
        enter("import");
        if !memory.read_only {
            return Err(Error::unsupported("it may change"));
        }
        let copy = Memory::zeros(memory.size);
        // SAFETY: the host keeps that range mapped.
        let bytes = unsafe { std::slice::from_raw_parts(memory.address.as_ptr(), memory.size) };
        copy.bytes().copy_from_slice(bytes);
        Ok(noted("buffer", copy))
    }
}

impl Async for Panicky {
    type Ticket = Noted<Vec<u8>>;

    fn start_read(&mut self, buffer: &Self::Buffer, at: usize, len: usize) -> Result<Self::Ticket> {
        enter("start_read");
        Ok(noted("ticket", buffer.0.bytes()[at..][..len].to_vec()))
    }

    fn finish_read(&mut self, ticket: Self::Ticket, out: &mut [u8]) -> Result<()> {
        enter("finish_read");
        out.copy_from_slice(&ticket.0);
        Ok(())
    }
}

impl Profile for Panicky {
    fn profile(&mut self, steps: &mut Self::Executable, _: ProfileMode) -> Result<Vec<Timing>> {
        enter("profile");
        steps.0.iter().try_for_each(Step::run).map(|()| Vec::new())
    }
}

impl OwnOps for Panicky {
    /// This is called before there is an instance, and so any option.
    fn ops() -> Vec<OpInfo> {
        assert!(std::env::var_os("PANIC_IN_OPS").is_none(), "asked to panic in ops");
        vec![OpInfo::new("panicky.sum", "x + y", &["x", "y"])]
    }

    fn infer(node: &Node) -> Result<Vec<TensorType>> {
        enter("infer");
        Ok(node.inputs.iter().flatten().take(1).map(|x| x.ty.clone()).collect())
    }

    fn decompose(_: &Node) -> Option<Vec<opdock_sdk::Step>> {
        enter("decompose");
        Some(vec![opdock_sdk::Step::new("add", [0, 1])])
    }
}
