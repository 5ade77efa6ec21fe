//! Predicted times: what each device and link can do, and what a node or a copy then takes.

mod measure;
mod work;

use opdock_ops::DType;
use opdock_sdk::{DeviceKind, Rates};
use serde::{Deserialize, Serialize};
pub(crate) use work::Work;

use crate::Device;
use crate::registry::cache::Cached;

/// No time that a plugin states, and no rate's reciprocal, is believed past this. Sums and products of
/// such figures stay finite.
pub(crate) const MAX_SECONDS: f64 = 1e6;

/// How fast a device multiplies by weights of one dtype.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ProductRate {
    /// The weights' dtype, by name.
    pub dtype: String,
    /// Floating-point operations a second, over many rows.
    pub flops: f64,
    /// Bytes of weights a second, for one row.
    pub bytes_per_second: f64,
}

/// How fast bytes move in one direction.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Link {
    /// For the smallest copy.
    pub latency_seconds: f64,
    /// For a large one.
    pub bytes_per_second: f64,
}

impl Link {
    /// The predicted time of one copy.
    pub fn seconds(self, bytes: usize) -> f64 {
        self.latency_seconds + bytes as f64 / self.bytes_per_second
    }

    /// From one device to another. It goes through the host, so a CPU's side of it is free.
    #[doc(hidden)]
    pub fn between(from: &Device, to: &Device) -> Self {
        let (down, up) = (from.calibration().download, to.calibration().upload);
        match (from.info().kind, to.info().kind) {
            (DeviceKind::Cpu, _) => up,
            (_, DeviceKind::Cpu) => down,
            _ => Self {
                latency_seconds: down.latency_seconds + up.latency_seconds,
                bytes_per_second: (down.bytes_per_second.recip() + up.bytes_per_second.recip())
                    .recip(),
            },
        }
    }
}

/// Where a [`Calibration`]'s figures come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum CalibrationSource {
    /// They were measured just now.
    Measured,
    /// They were measured earlier, with the same device, driver, plugin version and options.
    Cached,
    /// The plugin's `cost` extension gave them.
    Plugin,
}

/// How fast a device is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Calibration {
    /// Where the figures come from.
    pub source: CalibrationSource,
    /// To start an executable and wait for it.
    pub run_seconds: f64,
    /// What the smallest node adds.
    pub node_seconds: f64,
    /// Bytes a second that an elementwise kernel reads and writes.
    pub bytes_per_second: f64,
    /// Never empty. A dtype that is not listed takes the rates of the one nearest in size.
    pub products: Vec<ProductRate>,
    /// From the host.
    pub upload: Link,
    /// To the host.
    pub download: Link,
}

impl Calibration {
    /// The plugin's own figures, else cached ones unless `refresh`, else measured ones.
    pub(crate) fn obtain(device: &Device, refresh: bool) -> Self {
        let stated = device.rates().map(Self::stated).filter(Self::is_sound);
        let file =
            device.cache_dir().map(|dir| Cached::new(dir, "calibration", &device.fingerprint()));
        let cached = || {
            let stored: Self = file.as_ref().filter(|_| !refresh)?.load()?;
            Some(Self { source: CalibrationSource::Cached, ..stored }).filter(Self::is_sound)
        };
        stated.or_else(cached).unwrap_or_else(|| {
            let (measured, met_a_fault) = measure::measure(device);
            // Figures from a bad moment would mislead every later plan.
            if let Some(file) = file.filter(|_| !met_a_fault && !device.is_lost()) {
                file.store(&measured);
            }
            measured
        })
    }

    fn stated(rates: Rates) -> Self {
        let Rates { run_seconds, node_seconds, bytes_per_second, flops, .. } = rates;
        let link = Link {
            latency_seconds: rates.copy_seconds,
            bytes_per_second: rates.copy_bytes_per_second,
        };
        Self {
            source: CalibrationSource::Plugin,
            run_seconds,
            node_seconds,
            bytes_per_second,
            products: vec![ProductRate { dtype: DType::F32.to_string(), flops, bytes_per_second }],
            upload: link,
            download: link,
        }
    }

    fn is_sound(&self) -> bool {
        let links = [self.upload, self.download];
        let products = self.products.iter().flat_map(|rate| [rate.flops, rate.bytes_per_second]);
        let rates =
            products.chain([self.bytes_per_second]).chain(links.map(|link| link.bytes_per_second));
        let mut times = [self.run_seconds, self.node_seconds]
            .into_iter()
            .chain(links.map(|link| link.latency_seconds))
            .chain(rates.map(f64::recip));
        !self.products.is_empty() && times.all(|time| time > 0.0 && time <= MAX_SECONDS)
    }

    /// The time that this work adds to a run: its memory traffic or its arithmetic, whichever is slower.
    pub(crate) fn seconds(&self, work: Work) -> f64 {
        let bits = |dtype: DType| (dtype.block_bytes() as f64 / dtype.block_len() as f64).log2();
        let rate = work.product.and_then(|dtype| {
            let distance = |rate: &ProductRate| {
                rate.dtype.parse().map_or(f64::MAX, |other| (bits(other) - bits(dtype)).abs())
            };
            self.products.iter().min_by(|a, b| distance(a).total_cmp(&distance(b)))
        });
        let busy = match rate {
            Some(rate) => (work.bytes / rate.bytes_per_second).max(work.flops / rate.flops),
            None => work.bytes / self.bytes_per_second,
        };
        self.node_seconds + busy
    }
}
