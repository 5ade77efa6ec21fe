//! `opdock calibrate`: the figures from which the planner predicts times, and where they come from.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use opdock::{Calibration, CalibrationSource, Device, Link};
use serde_json::{Value as Json, json};

use crate::global::Global;
use crate::output;
use crate::units::{giga, time};

#[derive(clap::Args)]
pub struct Args {
    /// Show the figures that plans use now, and measure only a device that has none
    #[arg(long)]
    cached: bool,
}

/// A device's calibration, and how long it took to get.
pub struct Figures {
    device: Device,
    calibration: Arc<Calibration>,
    seconds: f64,
}

pub fn run(args: &Args, global: &Global) -> Result<()> {
    let devices = global.devices(&global.registry()?)?;
    let all =
        Figures::of(&devices, if args.cached { Device::calibration } else { Device::recalibrate });
    if global.json { Ok(output::json(&to_json(&all))?) } else { show(&all) }
}

impl Figures {
    /// One device after another, so that none disturbs another's measurement.
    pub fn of(devices: &[Device], obtain: fn(&Device) -> Arc<Calibration>) -> Vec<Self> {
        let timed = |device: &Device| {
            let start = Instant::now();
            let calibration = obtain(device);
            Self { device: device.clone(), calibration, seconds: start.elapsed().as_secs_f64() }
        };
        devices.iter().map(timed).collect()
    }

    fn source(&self) -> String {
        match self.calibration.source {
            CalibrationSource::Measured => format!("measured now, in {}", time(self.seconds)),
            CalibrationSource::Plugin => "stated by its plugin".to_owned(),
            _ => "measured earlier; `opdock calibrate` measures again".to_owned(),
        }
    }
}

pub fn show(all: &[Figures]) -> Result<()> {
    let describe = |link: Link| {
        format!("{} GB/s after {}", giga(link.bytes_per_second), time(link.latency_seconds))
    };
    for figures @ Figures { device, calibration, .. } in all {
        output::line(format_args!("{device}  {}", device.info().name))?;
        let row = |key: &str, value: String| [format!("  {key}"), value];
        let mut rows = vec![
            row("figures", figures.source()),
            row(
                "overhead",
                format!(
                    "{} a launch, {} a node",
                    time(calibration.run_seconds),
                    time(calibration.node_seconds)
                ),
            ),
            row("elementwise", format!("{} GB/s", giga(calibration.bytes_per_second))),
        ];
        rows.extend(calibration.products.iter().map(|rate| {
            let (many, one) = (giga(rate.flops), giga(rate.bytes_per_second));
            row(
                &format!("{} products", rate.dtype),
                format!("{many} GFLOP/s for many rows, {one} GB/s of weights for one"),
            )
        }));
        rows.extend([
            row("from the host", describe(calibration.upload)),
            row("to the host", describe(calibration.download)),
        ]);
        output::table(&rows)?;
    }
    let links: Vec<_> = links(all)
        .map(|(from, to, link)| [format!("link {from} to {to}"), describe(link)])
        .collect();
    Ok(output::table(&links)?)
}

pub fn to_json(all: &[Figures]) -> Json {
    let device = |Figures { device, calibration, seconds }: &Figures| {
        let mut entry = json!(**calibration);
        entry["id"] = json!(device.id());
        entry["seconds"] = json!(seconds);
        entry
    };
    let link = |(from, to, link): (&Device, &Device, Link)| json!({ "from": from.id(), "to": to.id(), "latency_seconds": link.latency_seconds, "bytes_per_second": link.bytes_per_second });
    json!({ "devices": all.iter().map(device).collect::<Vec<_>>(), "links": links(all).map(link).collect::<Vec<_>>() })
}

fn links(all: &[Figures]) -> impl Iterator<Item = (&Device, &Device, Link)> {
    let devices = || all.iter().map(|figures| &figures.device);
    let pairs = devices().flat_map(move |from| devices().map(move |to| (from, to)));
    pairs.filter(|(from, to)| from != to).map(|(from, to)| (from, to, Link::between(from, to)))
}
