//! A profile in Chrome's JSON trace format: a track for the runs, and one for each device, on which
//! a slice is what ran between two barriers.

use std::fs::File;
use std::io::{self, BufWriter, Write};

use serde_json::{Value as Json, json};

use super::phase::{Phase, Work, end};

pub fn write(file: File, phases: &[Phase]) -> io::Result<()> {
    let mut trace = Trace { out: BufWriter::new(file), tracks: Vec::new() };
    let process =
        json!({ "ph": "M", "pid": 1, "name": "process_name", "args": { "name": "opdock" } });
    write!(trace.out, "{{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n{process}")?;
    for phase in phases {
        for (number, run) in phase.runs.iter().enumerate() {
            trace.slice("runs", phase.name, run[0].start, end(run), json!({ "run": number }))?;
            for stage in run {
                let Work { device, kernels, .. } = Work::of(&stage.groups);
                let groups = stage.groups.iter();
                let details = json!({
                    "nodes": stage.names().join(", "),
                    "bytes": groups.clone().map(|group| group.bytes).sum::<f64>(),
                    "flops": groups.clone().map(|group| group.flops).sum::<f64>(),
                    "predicted_seconds": groups.map(|group| group.predicted_seconds).sum::<f64>(),
                });
                trace.slice(
                    &device,
                    &kernels.join(" | "),
                    stage.start,
                    stage.start + stage.seconds,
                    details,
                )?;
            }
        }
    }
    writeln!(trace.out, "\n]}}")?;
    trace.out.flush()
}

struct Trace {
    out: BufWriter<File>,
    /// Each track's name, and the nanosecond in which its last slice ended.
    tracks: Vec<(String, u64)>,
}

impl Trace {
    fn slice(
        &mut self,
        track: &str,
        name: &str,
        start: f64,
        end: f64,
        details: Json,
    ) -> io::Result<()> {
        let index =
            self.tracks.iter().position(|(name, _)| name == track).unwrap_or(self.tracks.len());
        let id = index + 1;
        if index == self.tracks.len() {
            self.tracks.push((track.to_owned(), 0));
            let naming = json!({ "ph": "M", "pid": 1, "tid": id, "name": "thread_name", "args": { "name": track } });
            write!(self.out, ",\n{naming}")?;
        }
        // Viewers drop a slice that partly overlaps another, if only by a rounding error.
        let nanoseconds = |seconds: f64| (seconds * 1e9) as u64;
        let start = nanoseconds(start).max(self.tracks[index].1);
        let end = nanoseconds(end).max(start);
        self.tracks[index].1 = end + 1;
        let [ts, dur] = [start, end - start].map(|time| time as f64 / 1e3);
        let event = json!({ "ph": "X", "pid": 1, "tid": id, "name": name, "ts": ts, "dur": dur, "args": details });
        write!(self.out, ",\n{event}")
    }
}
