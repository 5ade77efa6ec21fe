//! The kit can fail: it catches each planted fault, and passes the same plugin without it.

use serde_json::Value;

use crate::{check_faulty, counts};

/// Runs the chosen cases with a fault, and expects a failure whose error holds `symptom`.
fn failures(fault: &str, flags: &str, symptom: &str) -> Vec<Value> {
    let outcome = check_faulty(&format!("--json --option faulty.fault={fault} {flags}")).run();
    let report = outcome.json();
    let failures = report["failures"].as_array().expect("a list").clone();
    assert_eq!((outcome.status, counts(&report)[1]), (1, failures.len() as u64), "{report}");
    let shows =
        |failure: &&Value| failure["error"].as_str().is_some_and(|error| error.contains(symptom));
    assert!(failures.iter().any(|failure| shows(&failure)), "no {symptom:?} in {report}");
    failures
}

macro_rules! catches {
    ($($test:ident: $fault:literal in $group:literal shows $symptom:literal;)*) => {$(
        #[test]
        fn $test() {
            // A worker is replaced after each damaged guard, which would take most of the time.
            failures($fault, concat!("--in-process --case ", $group), $symptom);
        }
    )*};
}

catches! {
    broadcast_by_modulo_in_out_prod: "modulo-broadcast" in "out_prod" shows "from out_prod";
    broadcast_by_modulo_in_mul_mat: "modulo-broadcast" in "mul_mat" shows "from mul_mat";
    f16_read_as_f32: "f16-read-as-f32" in "sqr" shows "not exactly";
    strides_ignored: "strides-ignored" in "sqr" shows "not exactly";
    a_write_past_the_end: "write-past-end" in "sqr" shows "overwrote 1 guard bytes after";
    an_output_left_unwritten: "output-unwritten" in "sqr" shows "never written";
    top_k_wrong_on_ties: "top-k-ties" in "top_k" shows "from top_k";
    an_f16_accumulator_that_overflows: "f16-accumulator" in "mul_mat" shows "is inf, not exactly 262144.0";
    a_truncating_store_of_an_exact_op: "truncating-store" in "mul" shows "not exactly";
    a_truncating_store_of_an_inexact_op: "truncating-store" in "rms_norm" shows "from rms_norm";
    a_wrong_second_output_of_a_fused_pair: "fused-second-output" in "fused_norm" shows "from mul";
    a_wrong_first_output_of_a_fused_pair: "fused-first-output" in "fused_norm" shows "from rms_norm";
    a_bad_index_that_is_not_reported: "unchecked-index" in "get_rows" shows "the run did not fail";
    a_replay_on_stale_inputs: "stale-input" in "sqr" shows "not exactly";
    a_claim_with_no_memory_behind_it: "no-memory" in "sqr" shows "none is left";
    low_precision_that_is_not_claimed: "low-precision" in "rms_norm" shows "from rms_norm";
}

#[test]
fn one_dropped_term_in_4096_even_where_the_tolerance_is_loosest() {
    let failures = failures("dropped-term", "--in-process --case mul_mat", "not exactly");
    let is_quantised = |failure: &Value| {
        failure["graph"].as_str().is_some_and(|graph| graph.contains("q8_0[33, 4096]"))
    };
    assert_eq!(failures.iter().filter(|failure| is_quantised(failure)).count(), 3);
}

#[test]
fn a_crash_or_a_hang_fails_its_case_and_the_run_goes_on() {
    let cases = "--jobs 1 --case sqr/0,sqr/1,sqr/2,sqr/3,sqr/4,sqr/5,sqr/6,sqr/7";
    let crashed = failures("crash", cases, "crashed with signal: 6");
    let hung = failures("hang", &format!("{cases} --timeout 2"), "hung: no answer in 2 s");
    let ids =
        |failures: &[Value]| Vec::from_iter(failures.iter().map(|failure| failure["case"].clone()));
    assert_eq!(ids(&crashed), ids(&hung));
    assert!((2..8).contains(&crashed.len()), "only the cases of rank 2 fail: {crashed:?}");
}

#[test]
fn a_failure_that_no_one_reads_is_still_one() {
    for flags in ["", "--json"] {
        let mut command =
            check_faulty(&format!("--option faulty.fault=strides-ignored --case sqr {flags}"));
        command.command().stdout(std::io::pipe().unwrap().1);
        command.fails_with(&["cases failed"]);
    }
}

#[test]
fn low_precision_passes_where_it_is_claimed() {
    let flags =
        "--case rms_norm,out_prod --option faulty.fault=low-precision --option faulty.reduced=on";
    assert!(counts(&check_faulty(flags).json())[0] > 500);
}

#[test]
fn the_plugin_passes_without_a_fault() {
    let [passed, failed, unsupported] =
        counts(&check_faulty("--op sqr,mul,rms_norm,top_k,get_rows,mul_mat,out_prod").json());
    assert!(passed > 2000 && failed == 0 && unsupported > 0, "{passed}, {failed}, {unsupported}");
}
