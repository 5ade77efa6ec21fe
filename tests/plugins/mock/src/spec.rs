//! What a test says about a device, as JSON in the option `devices`.

use std::collections::HashMap;

use opdock_sdk::{DeviceInfo, DeviceKind, Heap, Rates};
use serde::Deserialize;

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Spec {
    /// `cpu`, `integrated`, `software`, or anything else for a card.
    pub kind: String,
    pub uuid: Option<u8>,
    /// Free bytes of its own, and of the host's RAM.
    pub heap: usize,
    pub host_heap: usize,
    pub max_size: usize,
    pub alignment: usize,
    /// Allocations fail past this, whatever the heaps promise.
    pub really_has: usize,
    /// Ops that it refuses.
    pub refuses: Vec<String>,
    /// It claims every other op, which serves for plans that never run.
    pub claims_all: bool,
    pub is_reduced: bool,
    /// It claims to import the host's memory, and then refuses to.
    pub claims_import: bool,
    /// Seconds that its first `compile` takes, as a cold compiler's does.
    pub warm_up: f64,
    /// The call in which it panics.
    pub panics_in: String,
    /// What its `prepare` does: `fuse`, or a fault: `reverse`, `drop` or `elide`.
    pub prepare: String,
    pub driver: String,
    /// `wide` and `fast` are tiers.
    pub features: Vec<String>,
    /// An op whose results get the wrong sign, unless the tier `wrong_with` is off.
    pub wrong_op: String,
    pub wrong_with: String,

    /// Whether it leaves its rates to calibration.
    pub is_uncalibrated: bool,
    pub launch: f64,
    pub node: f64,
    pub bandwidth: f64,
    pub flops: f64,
    pub copy_latency: f64,
    pub copy_bandwidth: f64,
    /// Seconds for each op, in place of the rates.
    pub seconds: HashMap<String, f64>,
}

impl Default for Spec {
    fn default() -> Self {
        Self {
            kind: String::new(),
            uuid: None,
            heap: 1 << 32,
            host_heap: 0,
            max_size: 1 << 40,
            alignment: 16,
            really_has: usize::MAX,
            refuses: Vec::new(),
            claims_all: false,
            is_reduced: false,
            claims_import: false,
            warm_up: 0.0,
            panics_in: String::new(),
            prepare: String::new(),
            driver: "none".to_owned(),
            features: Vec::new(),
            wrong_op: String::new(),
            wrong_with: String::new(),
            is_uncalibrated: false,
            launch: 20e-6,
            node: 2e-6,
            bandwidth: 1e12,
            flops: 1e14,
            copy_latency: 10e-6,
            copy_bandwidth: 2e10,
            seconds: HashMap::new(),
        }
    }
}

impl Spec {
    pub fn info(&self) -> DeviceInfo {
        let heaps =
            [(self.heap, false), (self.host_heap, true)].into_iter().filter(|(size, _)| *size > 0);
        let import = opdock_sdk::HostImport { alignment: 4096, file_mappings: true };
        let kind = match self.kind.as_str() {
            "cpu" => DeviceKind::Cpu,
            "integrated" => DeviceKind::IntegratedGpu,
            "software" => DeviceKind::Software,
            _ => DeviceKind::DiscreteGpu,
        };
        let heap = |(size, is_host_ram)| Heap { size, free: size, is_host_ram };
        let mut info = DeviceInfo::new("A mock", kind, heap((0, false)));
        info.uuid = self.uuid.map(|byte| [byte; 16]);
        info.driver = self.driver.clone();
        info.features = self.features.clone();
        info.heaps = heaps.map(heap).collect();
        info.buffers.alignment = self.alignment;
        info.buffers.max_size = self.max_size;
        info.buffers.host_import = self.claims_import.then_some(import);
        info
    }

    pub fn rates(&self) -> Option<Rates> {
        (!self.is_uncalibrated).then_some(Rates {
            run_seconds: self.launch,
            node_seconds: self.node,
            bytes_per_second: self.bandwidth,
            flops: self.flops,
            copy_seconds: self.copy_latency,
            copy_bytes_per_second: self.copy_bandwidth,
        })
    }
}
