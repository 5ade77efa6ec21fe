//! Kernels, on each backend.

use std::os::unix::fs::FileExt;
use std::sync::Arc;

use half::f16;
use opdock::{Array, Attrs, Constant, DType, Graph, Result};

use crate::{backends, compile, evaluate};

fn halves(shape: &[usize], value: impl Fn(usize) -> f32) -> Result<Array> {
    Array::new(
        shape,
        &Vec::from_iter((0..shape.iter().product()).map(|at| f16::from_f32(value(at)))),
    )
}

#[test]
fn a_sum_of_4096_products_of_eights_is_262144() -> Result<()> {
    for tokens in [1, 40] {
        let mut graph = Graph::new();
        let w = graph.constant("w", halves(&[32, 4096], |_| 8.0)?);
        let x = graph.constant("x", halves(&[tokens, 4096], |_| 8.0)?);
        let y = graph.mul_mat(w, x)?;
        for device in backends() {
            assert_eq!(evaluate(device, &graph, y)?.to_vec::<f32>()?, vec![262_144.0; 32 * tokens]);
        }
    }
    Ok(())
}

#[test]
fn an_infinite_value_behind_a_mask_has_no_effect() -> Result<()> {
    let mut graph = Graph::new();
    let q = graph.constant("q", Array::new([1, 1, 32], &[0f32; 32])?);
    let k = graph.constant("k", halves(&[1, 3, 32], |_| 1.0)?);
    let v = graph.constant("v", halves(&[1, 3, 32], |at| [2.0, f32::INFINITY, 4.0][at / 32])?);
    let mask = graph.constant("mask", Array::new([1, 3], &[0.0, f32::NEG_INFINITY, 0.0])?);
    let y =
        graph.node("flash_attn", &[q, k, v, mask].map(Some), &Attrs::new().with("scale", 1.0))?;
    for device in backends() {
        let found = evaluate(device, &graph, y)?.to_vec::<f32>()?;
        assert!(found.iter().all(|y| (y - 3.0).abs() < 1e-3), "{device}: {found:?}");
    }
    Ok(())
}

#[test]
fn three_matrices_serve_a_batch_of_six_in_pairs() -> Result<()> {
    let mut graph = Graph::new();
    let a = graph.constant("a", Array::new([3, 1, 1], &[1f32, 2.0, 3.0])?);
    let b = graph.constant("b", Array::new([6, 1, 1], &[1f32; 6])?);
    let y = graph.out_prod(a, b)?;
    for device in backends() {
        assert_eq!(evaluate(device, &graph, y)?.to_vec::<f32>()?, [1.0, 1.0, 2.0, 2.0, 3.0, 3.0]);
    }
    Ok(())
}

#[test]
fn larger_values_after_a_tie_for_the_last_place_are_kept() -> Result<()> {
    let (mut graph, mut row) = (Graph::new(), vec![5f32; 3000]);
    (row[0], row[1500], row[2999]) = (1.0, 8.0, 9.0);
    let x = graph.constant("x", Array::new([1, row.len()], &row)?);
    let y = graph.top_k(x, 4)?;
    for device in backends() {
        assert_eq!(evaluate(device, &graph, y)?.to_vec::<i32>()?, [2999, 1500, 1, 2]);
    }
    Ok(())
}

#[test]
fn a_view_may_start_at_any_value() -> Result<()> {
    let mut graph = Graph::new();
    let x = graph.constant("x", halves(&[80], |at| at as f32)?);
    let negated = |start| graph.slice(x, 0, start, start + 64).and_then(|view| graph.neg(view));
    let outputs = (0..9).map(negated).collect::<Result<Vec<_>>>()?;
    for device in backends() {
        let results = compile(device, &graph, &outputs)?.run_all::<[f32]>([])?;
        for (start, found) in results.into_iter().enumerate() {
            assert_eq!(found, halves(&[64], |at| -((start + at) as f32))?, "{device}");
        }
    }
    Ok(())
}

#[test]
fn rows_past_2_and_4_gib_are_not_the_first_rows_again() -> Result<()> {
    const ROW: usize = 1 << 12;

    // The file is sparse, and the CPU reads it where it lies.
    let (file, rows) = (tempfile::tempfile().unwrap(), (4 << 30) / ROW + 1);
    let ids = [0, rows as i32 / 2, rows as i32 - 1];
    file.set_len((rows * ROW) as u64).unwrap();
    for (id, value) in ids.into_iter().zip([1f32, 2.0, 3.0]) {
        file.write_all_at(&value.to_le_bytes(), id as u64 * ROW as u64).unwrap();
    }
    // SAFETY: the file has no name, so nothing else can change it.
    let table = unsafe {
        let map = Arc::new(memmap2::Mmap::map(&file).unwrap());
        Constant::mapped(DType::F32, [rows, ROW / 4], map, 0)?
    };
    let mut graph = Graph::new();
    let table = graph.constant("table", table);
    let ids = graph.constant("ids", Array::new([3], &ids)?);
    let y = graph.get_rows(table, ids)?;
    let found = evaluate("cpu", &graph, y)?.to_vec::<f32>()?;
    assert_eq!(Vec::from_iter(found.into_iter().step_by(ROW / 4)), [1.0, 2.0, 3.0]);
    Ok(())
}

#[test]
fn a_write_lands_after_the_run_before_it_and_before_the_next() -> Result<()> {
    // A small input is written in place, and a large one is staged.
    for (device, len) in backends().flat_map(|device| [(device, 16), (device, 1 << 20)]) {
        let mut graph = Graph::new();
        let x = graph.input("x", DType::F32, [len]);
        let y = graph.neg(x)?;
        let mut session = compile(device, &graph, &[y])?;
        let mut run = session.start();
        run.write(x, &vec![1f32; len])?;
        for value in [1f32, 2.0, 3.0] {
            run.execute()?;
            run.write(x, &vec![value + 1.0; len])?;
            assert!(run.get(y)?.to_vec::<f32>()? == vec![-value; len], "{device}, {len}");
        }
    }
    Ok(())
}
