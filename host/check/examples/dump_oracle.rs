//! Writes the oracle's work on every node of the suite to standard output, for
//! `bench/oracle_vs_torch.py`.
//!
//! Each node is a line of JSON, then the bytes of its inputs, then for each result its stored bytes
//! and, where `unrounded` is true, its values as f64. `results` is null for a bad index.

use std::collections::HashMap;
use std::io::{self, BufWriter, Write};

use opdock_check::oracle::{self, Answer, Array};
use opdock_check::{Case, cases};
use opdock_ops::Attr;
use serde_json::{Map, Value, json};

fn attr(value: &Attr) -> Value {
    match value {
        Attr::Bool(flag) => json!(flag),
        Attr::Int(number) => json!(number),
        Attr::Ints(list) => json!(list),
        Attr::Text(text) => json!(text),
        // As text, since JSON has no infinities.
        _ => json!({ "float": value.to_string() }),
    }
}

fn dump(case: &Case, out: &mut impl Write) -> io::Result<()> {
    let describe = |x: &Array| json!({ "dtype": x.dtype.name(), "shape": x.shape[..], "bytes": x.bytes.len() });
    let result =
        |x: &Answer| json!({ "stored": describe(&x.stored), "unrounded": x.unrounded.is_some() });
    let mut known: HashMap<_, _> = case.data(0).into_iter().collect();
    for node in &case.nodes {
        let op = node.bind(|id| &known[&id]);
        let answers = oracle::evaluate(&op, &case.result_types(node)).ok();
        let header = json!({
            "case": case.id(),
            "op": node.op,
            "attrs": Map::from_iter(node.attrs.iter().map(|(name, value)| (name.into(), attr(value)))),
            "inputs": Vec::from_iter(op.inputs().into_iter().map(|input| input.map(|x| describe(x)))),
            "results": answers.as_ref().map(|answers| Vec::from_iter(answers.iter().map(result))),
        });
        writeln!(out, "{header}")?;
        op.inputs().into_iter().flatten().try_for_each(|input| out.write_all(&input.bytes))?;
        let Some(answers) = answers else { break };
        for (&id, Answer { stored, unrounded }) in node.results.iter().zip(answers) {
            out.write_all(&stored.bytes)?;
            unrounded.iter().flatten().try_for_each(|value| out.write_all(&value.to_le_bytes()))?;
            known.insert(id, stored);
        }
    }
    Ok(())
}

fn main() -> io::Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    let cases = cases::all(0, false);
    cases.iter().filter(|case| case.group != "large").try_for_each(|case| dump(case, &mut out))?;
    out.flush()
}
