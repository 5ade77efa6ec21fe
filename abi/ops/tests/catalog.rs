//! The declarations: their manual, their shape rules and their messages.

use opdock_ops::{Attr, Attrs, Op, Schema, TensorType, manual};

#[test]
fn the_manual_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/ops.md");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, manual()).unwrap();
    }
    let is_current = std::fs::read_to_string(path).unwrap() == manual();
    assert!(is_current, "docs/ops.md is stale: run UPDATE_DOCS=1 cargo test -p opdock-ops");
}

/// `inputs` are types with spaces between them; `-` is one that is left out.
fn infer(op: &str, inputs: &str, attrs: &[(&str, Attr)]) -> String {
    let types: Vec<Option<TensorType>> = inputs
        .split_whitespace()
        .map(|text| (text != "-").then(|| text.parse().unwrap()))
        .collect();
    let attrs: Attrs = attrs.iter().cloned().collect();
    match Op::parse(op, types.iter().map(Option::as_ref), &attrs).and_then(|op| op.infer()) {
        Ok(results) => results.iter().map(ToString::to_string).collect::<Vec<_>>().join(" "),
        Err(error) => error.to_string(),
    }
}

fn ints(values: &[i64]) -> Attr {
    Attr::Ints(values.to_vec())
}

#[test]
fn results_have_the_declared_types() {
    assert_eq!(infer("add", "f16[3,1,5] f32[4,1]", &[]), "f16[3, 4, 5]");
    assert_eq!(infer("mul", "f32[] BF16[0,2]", &[]), "f32[0, 2]");
    assert_eq!(infer("mul_mat", "q4_k[3,7,256] f32[2,6,4,256]", &[]), "f32[2, 6, 4, 7]");
    assert_eq!(infer("out_prod", "f16[3,16,256] f32[6,16,1]", &[]), "f32[6, 1, 256]");
    assert_eq!(infer("reshape", "q8_0[6,64]", &[("shape", ints(&[-1, 4, 32]))]), "q8_0[3, 4, 32]");
    assert_eq!(
        infer(
            "slice",
            "f32[9]",
            &[("axis", (-1).into()), ("start", (-4).into()), ("stop", i64::MAX.into())]
        ),
        "f32[4]"
    );
    assert_eq!(
        infer("arange", "", &[("start", 1.into()), ("stop", 0.into()), ("step", (-0.3).into())]),
        "f32[4]"
    );
    let attention = [("scale", 1.into()), ("lse", true.into())];
    assert_eq!(
        infer("flash_attn", "f32[6,3,32] q8_0[2,9,32] f16[2,9,5] - i64[3,2]", &attention),
        "f32[3, 6, 5] f32[3, 6]"
    );
}

#[test]
fn refusals_name_the_cause() {
    let cases = [
        (infer("mulmat", "", &[]), "did you mean `mul_mat`?"),
        (infer("add", "f32[2] i32[2]", &[]), "the second input is i32"),
        (infer("add", "f32[2]", &[]), "the input `b` is missing"),
        (infer("neg", "f32[2] f32[2]", &[]), "got 2 inputs"),
        (infer("mul_mat", "f32[4,2,2] f32[6,2,2]", &[]), "must be a multiple"),
        (infer("leaky_relu", "f32[2]", &[]), "`slope` is required"),
        (
            infer("leaky_relu", "f32[2]", &[("slop", 1.into())]),
            "unknown attribute \"slop\"; it takes `slope`",
        ),
        (infer("top_k", "f32[2]", &[("k", (-1).into())]), "may not be negative"),
        (infer("reshape", "q8_0[2,32]", &[("shape", ints(&[4, 16]))]), "not whole blocks"),
        (infer("reshape", "f32[0]", &[("shape", ints(&[0, -1]))]), "cannot take the shape"),
        (
            infer("reshape", "f32[2]", &[("shape", ints(&[i64::MAX, i64::MAX, 2]))]),
            "cannot take the shape",
        ),
        (infer("permute", "f32[2,2]", &[("axes", ints(&[0, 0]))]), "each of 2 axes once"),
        (infer("repeat", "f32[1]", &[("shape", ints(&[1 << 40, 1 << 40]))]), "too large"),
        (infer("cast", "f32[256]", &[("dtype", "q4_k".into())]), "can only be read"),
    ];
    for (message, expected) in cases {
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn an_attribute_at_its_default_is_not_sent() {
    let given = Attrs::new()
        .with("base", 100)
        .with("pairs", "ADJACENT")
        .with("freq_scale", 1.0)
        .with("dims", 4);
    let op = Op::parse("rope", [Some(()), Some(())], &given).unwrap();
    assert_eq!(op.attrs(), Attrs::new().with("base", 100.0).with("dims", 4));
    assert_eq!(Op::parse("rope", [Some(()), Some(())], &op.attrs()).unwrap(), op);
    assert!(std::ptr::eq(op.schema(), Schema::find("rope").unwrap()));
}
