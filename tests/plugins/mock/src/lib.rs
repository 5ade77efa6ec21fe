//! A plugin whose devices the tests describe: their heaps, speeds, refusals and faults.
//!
//! It computes the twelve primitives, and puts off every run for as long as the ABI allows, so a
//! missing wait shows. It logs each call, for tests of order. It fails any call that breaks the
//! ABI's promises about memory.

#[path = "../../twelve/src/kernels.rs"]
mod kernels;
mod spec;

use std::sync::{Arc, Mutex};

use kernels::{Memory, Step};
use opdock_sdk::{Async, Buffers, Cancel, Cost, Device, DeviceInfo, Error, Fusion, Matcher, Node};
use opdock_sdk::{
    OptionInfo, Options, Plugin, Precision, Prepare, Rates, Refusal, Result, Subgraph, Usage,
};
use spec::Spec;

struct Mock(Vec<Spec>);

opdock_sdk::export!(Mock: prepare, cost, r#async);

impl Plugin for Mock {
    const NAME: &'static str = "mock";
    const VERSION: &'static str = "1";
    const OPTIONS: &'static [OptionInfo] = &[
        OptionInfo { name: "devices", help: "a JSON list, with an object for each device" },
        OptionInfo { name: "wide", help: "on (default) or off: a tier, when a device is opened" },
        OptionInfo { name: "fast", help: "on (default) or off: another" },
    ];
    type Device = Pretender;

    fn load(options: &Options) -> Result<Self> {
        serde_json::from_str(options.text("devices").unwrap_or("[{}]"))
            .map(Self)
            .map_err(Error::invalid)
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        self.0.iter().for_each(|spec| assert_ne!(spec.panics_in, "devices"));
        Ok(self.0.iter().map(Spec::info).collect())
    }

    fn open(&self, index: usize, options: &Options) -> Result<Pretender> {
        let mut spec = self.0[index].clone();
        if !options.switch(&spec.wrong_with, true)? {
            spec.wrong_op.clear();
        }
        let device = Pretender { index, spec, held: 0, queue: Vec::new() };
        device.enter("open");
        Ok(device)
    }
}

struct Pretender {
    index: usize,
    spec: Spec,
    held: usize,
    queue: Vec<Arc<Program>>,
}

struct Program {
    steps: Vec<Step>,
    scratch: Vec<(Memory, std::ops::Range<usize>, usize)>,
    /// The f32 results to negate, each after its step.
    spoilt: Vec<(Memory, std::ops::Range<usize>, usize)>,
    outcome: Mutex<Result<()>>,
}

impl Pretender {
    fn enter(&self, call: &str) {
        assert!(self.spec.panics_in != call, "asked to panic in {call}");
        tracing::trace!("{} {call}", self.index);
    }

    fn catch_up(&mut self) {
        for program in self.queue.drain(..) {
            let outcome = program.steps.iter().enumerate().try_for_each(|(index, step)| {
                // Scratch that overlapped a live tensor would spoil it.
                for (memory, bytes, _) in
                    program.scratch.iter().filter(|(_, _, first)| *first == index)
                {
                    memory.bytes()[bytes.clone()].fill(0xFF);
                }
                step.run()?;
                for (memory, bytes, _) in program.spoilt.iter().filter(|(_, _, at)| *at == index) {
                    memory.bytes()[bytes.clone()].chunks_mut(4).for_each(|value| value[3] ^= 0x80);
                }
                Ok(())
            });
            *program.outcome.lock().unwrap() = outcome;
        }
    }
}

/// Fails if a group writes bytes that another of its storages uses.
fn check_disjoint(nodes: &[Node]) -> Result<()> {
    for output in nodes.iter().flat_map(|node| &node.outputs) {
        let mut others = nodes
            .iter()
            .flat_map(Node::tensors)
            .filter(|other| other.storage != output.storage && other.buffer == output.buffer);
        let own = output.byte_range();
        if others.any(|other| {
            other.byte_range().start.max(own.start) < other.byte_range().end.min(own.end)
        }) {
            return Err(Error::internal(format_args!("two tensors of {} overlap", nodes[0])));
        }
    }
    Ok(())
}

impl Device for Pretender {
    type Buffer = Memory;
    type Kernel = ();
    type Executable = Arc<Program>;

    fn allocate(&mut self, size: usize, _: Usage) -> Result<Memory> {
        self.enter("allocate");
        if size > self.spec.max_size {
            return Err(Error::internal("a buffer past the largest size"));
        }
        if self.held + size > self.spec.really_has {
            return Err(Error::out_of_memory(format_args!(
                "{} bytes are free",
                self.spec.really_has - self.held
            )));
        }
        self.held += size;
        tracing::trace!("{} holds {}", self.index, self.held);
        Ok(Memory::zeros(size))
    }

    fn free(&mut self, buffer: Memory) {
        self.held -= buffer.bytes().len();
        tracing::trace!("{} holds {}", self.index, self.held);
    }

    fn write(&mut self, buffer: &Memory, offset: usize, data: &[u8]) -> Result<()> {
        self.enter("write");
        self.catch_up();
        buffer.bytes()[offset..][..data.len()].copy_from_slice(data);
        Ok(())
    }

    fn read(&mut self, buffer: &Memory, offset: usize, out: &mut [u8]) -> Result<()> {
        self.enter("read");
        self.catch_up();
        out.copy_from_slice(&buffer.bytes()[offset..][..out.len()]);
        Ok(())
    }

    fn select(&self, node: &Node) -> Result<(), Refusal> {
        self.enter("select");
        if self.spec.refuses.contains(&node.op) {
            return Err(Refusal::because("asked to refuse"));
        }
        if self.spec.claims_all { Ok(()) } else { kernels::select(node) }
    }

    fn precision(&self, (): &()) -> Precision {
        if self.spec.is_reduced { Precision::Reduced } else { Precision::Full }
    }

    fn compile(
        &mut self,
        subgraph: &Subgraph,
        buffers: &Buffers<Memory>,
        _: Cancel,
    ) -> Result<Arc<Program>> {
        self.enter("compile");
        let warm_up = std::mem::take(&mut self.spec.warm_up);
        std::thread::sleep(std::time::Duration::from_secs_f64(warm_up));
        let (mut steps, mut scratch, mut spoilt) = (Vec::new(), Vec::new(), Vec::new());
        for group in &subgraph.groups {
            check_disjoint(&group.nodes)?;
            let bytes = group.scratch.offset..group.scratch.offset + group.scratch.size;
            scratch.extend(
                buffers
                    .get(group.scratch.buffer)
                    .map(|memory| (memory.clone(), bytes, steps.len())),
            );
            for node in &group.nodes {
                self.select(node)?;
                let memory =
                    buffers.get(node.output().buffer).filter(|_| node.op == self.spec.wrong_op);
                spoilt.extend(
                    memory.map(|memory| (memory.clone(), node.output().byte_range(), steps.len())),
                );
                steps.push(Step::new(node, |id| buffers.get(id).cloned())?);
            }
        }
        Ok(Arc::new(Program { steps, scratch, spoilt, outcome: Mutex::new(Ok(())) }))
    }

    fn run(&mut self, program: &mut Arc<Program>, _: Cancel) -> Result<()> {
        self.enter("run");
        self.queue.push(program.clone());
        Ok(())
    }

    fn wait(&mut self, program: &mut Arc<Program>) -> Result<()> {
        self.enter("wait");
        self.catch_up();
        program.outcome.lock().unwrap().clone()
    }
}

impl Prepare for Pretender {
    fn prepare(&mut self, nodes: &[Node]) -> Result<Vec<Fusion>> {
        self.enter("prepare");
        let mut matcher = Matcher::new(nodes);
        if self.spec.prepare == "fuse" {
            // Pairs that lie apart, so that the matcher has to refuse some and reorder for others.
            for first in 0..nodes.len().saturating_sub(3) {
                matcher
                    .fuse(Fusion::new([first, first + 3], 1).with_label("pair").with_scratch(100));
            }
        }
        let mut groups = matcher.finish();
        match self.spec.prepare.as_str() {
            "reverse" => groups.reverse(),
            "drop" => groups.truncate(1),
            "elide" => groups[0].elided.push(nodes[0].output().storage),
            _ => {}
        }
        Ok(groups)
    }
}

impl Cost for Pretender {
    fn rates(&self) -> Option<Rates> {
        self.spec.rates()
    }

    fn seconds(&self, node: &Node) -> Option<f64> {
        self.spec.seconds.get(&node.op).copied()
    }
}

impl Async for Pretender {
    type Ticket = Vec<u8>;

    fn start_read(&mut self, buffer: &Memory, offset: usize, len: usize) -> Result<Vec<u8>> {
        self.enter("start_read");
        self.catch_up();
        Ok(buffer.bytes()[offset..][..len].to_vec())
    }

    fn finish_read(&mut self, bytes: Vec<u8>, out: &mut [u8]) -> Result<()> {
        self.enter("finish_read");
        out.copy_from_slice(&bytes);
        Ok(())
    }
}
