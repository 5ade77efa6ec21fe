//! Each field and each status that a plugin gives may be wrong. The host skips the plugin, does
//! without the answer or returns an error, in its own process and from a child alike.

use opdock::Helper;

use crate::HELPER;
use crate::liar::{Liar, outcome};

const HUGE: [u64; 3] = [1 << 32, 1 << 63, u64::MAX];
const NOT_TIMES: [f64; 5] = [f64::NAN, f64::INFINITY, -1.0, f64::MAX, 1e300];

/// Lies, and those that did not end as they should.
#[derive(Default)]
struct Trial {
    count: usize,
    wrong: Vec<String>,
}

impl Trial {
    /// Tells each of the `names` with each of the `values`. The error must hold `expected`; if that
    /// is `None`, the work must give the right results.
    fn tell(&mut self, names: &str, values: &[u64], expected: Option<&str>) {
        for lies in
            names.split(' ').flat_map(|name| values.iter().map(move |n| format!("{name}={n}")))
        {
            let liar = Liar::new(&lies);
            let isolated = liar.builder().isolate("liar", Helper::new(HELPER));
            for (place, builder) in [("here", liar.builder()), ("isolated", isolated)] {
                let found = outcome(builder).err();
                let is_right = match (&found, expected) {
                    (Some(error), Some(words)) => {
                        error.contains(words) && !error.contains(char::is_control)
                    }
                    (found, expected) => found.is_none() && expected.is_none(),
                };
                self.count += 1;
                if !is_right || !liar.has_lied() {
                    self.wrong
                        .push(format!("{lies}, {place}, told {}: {found:.200?}", liar.has_lied()));
                }
            }
        }
    }

    fn fails(&mut self, names: &str, values: &[u64], words: &str) {
        self.tell(names, values, Some(words));
    }

    fn works(&mut self, names: &str, values: &[u64]) {
        self.tell(names, values, None);
    }

    #[track_caller]
    fn end(self) {
        assert!(self.wrong.is_empty(), "{:#?}", self.wrong);
        println!("{} faults", self.count);
    }
}

/// Each of the names, with this ending.
fn with(names: &str, ending: &str) -> String {
    Vec::from_iter(names.split(' ').map(|name| format!("{name}{ending}"))).join(" ")
}

#[test]
fn a_null_entry_skips_the_plugin_or_only_its_extension() {
    let mut trial = Trial::default();
    let core = "load unload list_devices open_device close_device allocate free write read \
                supports_op compile run wait drop_executable extension";
    for entry in core.split(' ') {
        trial.fails(&format!("table.{entry}"), &[0], &format!("`{entry}` of its table is null"));
    }
    trial.fails("schema.infer", &[0], "`infer` of its op_schema table is null");
    trial.works("preparing.prepare packing.choose packing.pack cost.rates cost.seconds", &[0]);
    trial.works("importing.import async.start_read async.finish_read profiling.profile", &[0]);
    trial.works("schema.decompose", &[0]);
    trial.works("extension_table", &[0, 1]);
    trial.fails("entry_table", &[0, 1], "no table");
    trial.fails("table.abi_version", &[0, 2, u32::MAX.into()], "ABI version");
    trial.end();
}

/// The texts that only describe something.
const DESCRIPTIONS: &str = "table.version option.name option.help op.meaning input->name example \
                            attr.value.name device.name device.driver feature fusion.label";

#[test]
fn text_that_is_null_or_not_utf8_is_replaced_or_refused() {
    let mut trial = Trial::default();
    for ending in ["", ".data"] {
        trial.works(&with(DESCRIPTIONS, ending), &[0]);
        trial.works(&with("log", ending), &[0]);
        trial.fails(&with("table.name op.name", ending), &[0], "lower");
        trial.fails(&with("step.op by.name", ending), &[0], "the decomposition of");
    }
    trial.fails("message", &[0], "liar:0: a\u{fffd}\u{fffd} [2J");
    trial.fails("message.data message.len message.times", &[0], "it gave no reason");
    trial.end();
}

#[test]
fn an_absurd_length_is_refused_before_anything_is_read() {
    let mut trial = Trial::default();
    let texts =
        format!("{DESCRIPTIONS} table.name op.name message step.op by.name by.kind=3,by.text");
    let lists = "table.options schema.ops op.inputs op.attrs op.examples device.features \
                 device.heaps fusion.nodes result.shape step.inputs step.attrs";
    for len in [1 << 32, u64::MAX] {
        trial.fails(&with(&texts, ".len"), &[len], &format!("of {len} bytes"));
        trial.fails(&with(lists, ".len"), &[len], &format!("a list of {len}"));
        trial.fails("fusion.elided.len by.kind=4,by.integers.len", &[len], "a list of");
        trial.works("log.len", &[len]);
    }
    trial.fails(&with(lists, ".data"), &[1], "a misaligned list");
    // An empty list may point anywhere.
    trial.works("fusion.elided.data table.options.len=0,table.options.data", &[0, 1]);
    trial.fails("device.times fusion.times result.times step.times", &[1 << 16], "more than 4096");
    trial.fails("message.times", &[1 << 20], "a lie in run");
    trial.end();
}

#[test]
fn absurd_sizes_and_alignments_cost_only_that_device() {
    let mut trial = Trial::default();
    let (alignment, max_size) = ("device.buffers.alignment", "device.buffers.max_size");
    trial.fails(alignment, &[0, 3, 1 << 17, 1 << 63, u64::MAX], "claims an alignment");
    trial.fails(max_size, &[0, 1], "claims an alignment");
    trial.fails(max_size, &[16], "largest buffer");
    trial.works(&format!("{max_size} heap.size heap.free"), &HUGE);
    trial.works("device.buffers.import_alignment", &[0, 3, 1 << 32, u64::MAX]);
    trial.fails("heap.size heap.free device.heaps.len device.heaps.data", &[0], "liar:0 has 0 B");
    trial.fails("device.times", &[0], "no devices");
    trial.works("device.kind precision", &[4711]);
    trial.fails("allocation->buffer", &[0], "the handle 0");
    trial.works("imported->buffer", &[0]);
    trial.works("allocation->host_pointer", &[0, 1]);
    trial.end();
}

#[test]
fn absurd_scratch_padding_and_packing_overflow_nothing() {
    let mut trial = Trial::default();
    let boundless = format!("device.buffers.max_size={0},heap.size={0},heap.free={0}", u64::MAX);
    for asked in ["fusion.scratch", "fusion.padding"] {
        trial.works(asked, &[1, 1000]);
        trial.fails(asked, &HUGE, "more than its largest buffer");
        trial.fails(&format!("{boundless},{asked}"), &[1 << 55, u64::MAX], "more than");
        trial.fails(
            &format!("device.buffers.max_size={},{asked}", 1u64 << 50),
            &[1 << 39],
            "missing",
        );
    }
    trial.works("packing->bytes packing->row_granule", &[0, 1 << 32, u64::MAX]);
    trial.works(&format!("{boundless},packing->bytes"), &[1 << 55, u64::MAX]);
    trial.fails("node", &[u32::MAX.into()], "named node");
    trial.fails("fusion.nodes.len fusion.nodes.data", &[0], "an empty group");
    trial.fails("fusion.times", &[0], "left out");
    trial.fails("fusion.times", &[2], "twice");
    trial.fails("fusion.elided.len", &[1], "elided");
    trial.end();
}

#[test]
fn absurd_rates_and_timings_are_measured_instead() {
    let mut trial = Trial::default();
    let not_times = NOT_TIMES.map(f64::to_bits);
    let not_rates = [f64::NAN, f64::INFINITY, -1.0, 0.0, f64::MIN_POSITIVE].map(f64::to_bits);
    trial.works("rates->run_seconds rates->node_seconds rates->copy_seconds", &not_times);
    trial.works("rates->bytes_per_second rates->flops rates->copy_bytes_per_second", &not_rates);
    trial.works("estimate timing.start timing.seconds", &not_times);
    trial.works("timing.first_group timing.groups", &[100, u32::MAX.into()]);
    trial.works("timing.groups timing.times", &[0]);
    trial.end();
}

#[test]
fn a_wrong_shape_rule_or_decomposition_is_an_error() {
    let mut trial = Trial::default();
    trial.fails("result.dtype attr.value.kind", &[4711], "code 4711");
    // A decomposition in a later host's terms is as good as none.
    trial.works("by.kind", &[4711]);
    trial.fails("result.times", &[0], "no result");
    trial.fails("extent", &[1 << 63, u64::MAX], "template.axpy");
    trial.fails("operand", &[2], "no value 2");
    trial.fails("step.inputs.len step.attrs.len", &[0], "the decomposition of");
    trial.end();
}

#[test]
fn any_call_may_keep_returning_any_status() {
    let mut trial = Trial::default();
    let (cancelled, lost, others) = (4, 3, [1, 2, 5, 6, 4711]);
    for call in "load list_devices open_device supports_op infer".split(' ') {
        trial.fails(call, &others, &format!("a lie in {call}"));
        trial.fails(call, &[lost, cancelled], &format!("a lie in {call}"));
    }
    let on_device = "allocate write read compile run wait prepare choose pack profile \
                     device.kind=3,start_read device.kind=3,finish_read";
    trial.fails(on_device, &[1, 2, lost, 5, 6, 4711], "a lie in");
    trial.fails(on_device, &[cancelled], "cancelled");
    trial.works("rates seconds import", &others);
    trial.works("decompose", &[1]);
    trial.fails("decompose", &others[1..], "a lie in decompose");
    trial.end();
}
