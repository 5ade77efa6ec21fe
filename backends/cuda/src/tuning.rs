//! TUNING
#![allow(clippy::all)]
use crate::driver::{memory::Buffer, stream::Stream};
use crate::executable::Executable;
use std::sync::Mutex;

pub static SET: Mutex<String> = Mutex::new(String::new());
fn pairs() -> Vec<(String, String)> {
    let set = SET.lock().unwrap().clone();
    let own =
        set.split(',').filter_map(|p| p.split_once('=')).map(|(a, b)| (a.to_owned(), b.to_owned()));
    own.chain(std::env::vars().filter(|(n, _)| n.starts_with("T_") || n.starts_with("D_")))
        .collect()
}
pub fn knob(name: &str, default: usize) -> usize {
    pairs().iter().find(|p| p.0 == name).map_or(default, |p| p.1.parse().unwrap())
}
pub fn text(path: &str, own: &'static str) -> &'static str {
    static READ: Mutex<Vec<(String, &'static str)>> = Mutex::new(Vec::new());
    let Ok(root) = std::env::var("T_SRC") else { return own };
    let mut read = READ.lock().unwrap();
    if let Some(found) = read.iter().find(|p| p.0 == path) {
        return found.1;
    }
    let text: &'static str = std::fs::read_to_string(format!("{root}/{path}")).unwrap().leak();
    read.push((path.into(), text));
    text
}
pub fn defines(file: &str) -> String {
    let text = text(&format!("{file}.cu"), "");
    let all = pairs()
        .into_iter()
        .filter(|p| p.0.starts_with("D_") && (text.contains(&p.0) || p.0.starts_with("D_ALL")));
    all.map(|(n, v)| format!("#define {n} {v}\n")).collect()
}
pub fn variants(groups: usize, prefill: bool) -> Vec<String> {
    let list = std::env::var(if prefill { "T_PREFILL" } else { "T_DECODE" }).unwrap_or_default();
    list.split_whitespace().filter(|_| groups > 15).map(Into::into).collect()
}
pub const SLOT: usize = 1024 * 8 * 8;
pub fn sweep(stream: &Stream, variants: &mut [(String, Executable)]) {
    for (name, executable) in variants {
        let go = |e: &mut Executable| e.run(stream, opdock_sdk::Cancel::never()).unwrap();
        go(executable);
        let start = stream.mark().unwrap();
        (0..4).for_each(|_| go(executable));
        let end = stream.mark().unwrap();
        stream.wait().unwrap();
        eprintln!(
            "variant {name}: {:.1} us, {} launches",
            end.seconds_since(&start).unwrap() / 4.0 * 1e6,
            executable.names.len()
        );
        let Some(trace) = &executable.trace else { continue };
        let host = Buffer::pinned(&stream.context, trace.len).unwrap();
        stream.copy((&host, 0), (trace, 0), trace.len).unwrap();
        stream.wait().unwrap();
        let words = unsafe {
            std::slice::from_raw_parts(
                host.host_pointer().unwrap().as_ptr().cast::<u64>(),
                trace.len / 8,
            )
        };
        let (count, mut zero, mut last) = (executable.names.len(), 0, 0);
        let shown = knob("T_SHOWN", 16);
        for (index, name) in executable.names.iter().enumerate() {
            let blocks: Vec<_> =
                words[index * SLOT / 8..][..SLOT / 8].chunks(8).filter(|b| b[0] != 0).collect();
            if index == 0 {
                zero = blocks[0][0];
                last = zero
            }
            let end = blocks.iter().map(|b| b[6]).max().unwrap();
            if (0..2).contains(&index)
                || (count / 2..count / 2 + shown).contains(&index)
                || index + 2 >= count
            {
                let mut line = format!(
                    "{index:4} {name:44} @{:8.1} +{:6.1} |",
                    (end - zero) as f64 / 1e3,
                    (end as i64 - last as i64) as f64 / 1e3
                );
                for mark in 0..7 {
                    let mut t: Vec<_> = blocks
                        .iter()
                        .filter(|b| b[mark] != 0)
                        .map(|b| (b[mark] as i64 - last as i64) as f64 / 1e3)
                        .collect();
                    t.sort_by(f64::total_cmp);
                    if !t.is_empty() {
                        line += &format!(
                            " m{mark} {:.1}/{:.1}/{:.1}",
                            t[0],
                            t[t.len() / 2],
                            t[t.len() - 1]
                        )
                    }
                }
                let cores: std::collections::HashSet<_> = blocks.iter().map(|b| b[7]).collect();
                eprintln!("{line} sms {}", cores.len());
            }
            last = end.max(last);
        }
    }
}
