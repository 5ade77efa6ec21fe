//! What a graph means: views, state, its versions, and failed runs.

use opdock::{Array, DType, Error, Graph, Registry, State, Value, Workspace};
use serde_json::json;

use crate::support::*;

fn cpu() -> Workspace {
    builder().build().unwrap().workspace(&on("cpu")).unwrap()
}

fn counting(graph: &mut Graph, shape: &[usize]) -> Value {
    let values: Vec<_> = (0..shape.iter().product()).map(|index: usize| index as f32).collect();
    graph.constant("counting", Array::new(shape, &values).unwrap())
}

fn evaluate(workspace: &Workspace, graph: &Graph, outputs: &[Value]) -> Vec<Vec<f32>> {
    let mut session = workspace.plan(graph, outputs.iter().copied()).unwrap().compile().unwrap();
    session.run_all::<Array>([]).unwrap().iter().map(|output| output.to_vec().unwrap()).collect()
}

#[test]
fn the_readme_example_runs() -> opdock::Result<()> {
    let registry = Registry::discover()?;
    let mut graph = Graph::new();
    let w = graph.constant("w", Array::new([64, 256], &[1f32 / 256.0; 64 * 256])?);
    let x = graph.input("x", DType::F32, [4, 256]);
    let h = graph.mul_mat(w, x)?;
    let y = graph.silu(h)?;
    let mut session = registry.plan(&graph, [y])?.compile()?;
    let [result] = session.run([(x, &[1f32; 4 * 256])])?;
    assert_close(&result, &Array::new([4, 64], &[0.731_058_6f32; 256])?, 1e-6, "silu(1)");
    Ok(())
}

#[test]
fn a_reshape_copies_only_where_strides_cannot_say_it() -> opdock::Result<()> {
    let mut graph = Graph::new();
    let x = counting(&mut graph, &[2, 3, 4]);
    let swapped = graph.permute(x, vec![1, 0, 2])?;
    let tail = graph.slice(swapped, -1, -2, 100)?;
    let expected = [2., 3., 14., 15., 6., 7., 18., 19., 10., 11., 22., 23.];
    for (shape, nodes) in [(vec![3, 1, 2, 2], 1), (vec![6, 2], 2), (vec![-1], 2)] {
        let view = graph.reshape(tail, shape)?;
        let y = graph.abs(view)?;
        assert_eq!(evaluate(&cpu(), &graph, &[y]), [expected]);
        assert_eq!(
            cpu().plan(&graph, [y])?.nodes().iter().filter(|node| node.group.is_some()).count(),
            nodes
        );
    }
    Ok(())
}

#[test]
fn any_value_can_be_an_output() -> opdock::Result<()> {
    let mut graph = Graph::new();
    let x = counting(&mut graph, &[2, 2]);
    let (negated, empty) = (graph.neg(x)?, graph.slice(x, 0, 1, 1)?);
    let (row, turned) = (graph.slice(negated, 0, 1, 2)?, graph.permute(negated, vec![1, 0])?);
    let nothing = graph.exp(empty)?;
    let total = graph.sum(nothing)?;
    let expected = [
        vec![0., 1., 2., 3.],
        vec![-2., -3.],
        vec![0., -2., -1., -3.],
        vec![],
        vec![0.],
        vec![-2., -3.],
    ];
    assert_eq!(evaluate(&cpu(), &graph, &[x, row, turned, nothing, total, row]), expected);
    Ok(())
}

/// A graph that puts a row of sevens at the row `id` of the state.
fn update(state: &State) -> (Graph, Value, Value, Value) {
    let mut graph = Graph::new();
    let (old, id) = (graph.state("cache", state), graph.input("id", DType::I32, [1]));
    let row = graph.constant("row", Array::new([1, 2], &[7f32; 2]).unwrap());
    let new = graph.named("store").set_rows(old, row, id).unwrap();
    (graph, old, id, new)
}

#[test]
fn the_old_version_of_state_keeps_its_values_after_an_update() -> opdock::Result<()> {
    let state = State::new(Array::new([2, 2], &[1f32, 2., 3., 4.])?);
    let (mut graph, old, id, new) = update(&state);
    let change = graph.sub(new, old)?;
    let mut session = cpu().plan(&graph, [change, old])?.compile()?;
    let [change, before] = session.run([(id, &[1])])?;
    assert_eq!(
        (change.to_vec::<f32>()?, before.to_vec::<f32>()?),
        (vec![0., 0., 4., 3.], vec![1., 2., 3., 4.])
    );
    let [change, _] = session.run([(id, &[0])])?;
    assert_eq!(change.to_vec::<f32>()?, [6., 5., 0., 0.]);

    let row = graph.slice(new, 0, 0, 1)?;
    graph.set_rows(old, row, id)?;
    assert_error(cpu().plan(&graph, [new]), &["\"cache\"", "another node has updated"]);
    Ok(())
}

#[test]
fn a_failed_run_poisons_state_until_a_reset() -> opdock::Result<()> {
    let (state, workspace) = (State::zeros(DType::F32, [2, 2])?, cpu());
    let (graph, _, id, _) = update(&state);
    let mut session = workspace.plan(&graph, [])?.compile()?;
    session.run_all([(id, &[0])])?;
    assert_error(session.run_all([(id, &[2])]), &["set_rows \"store\"", "out of range"]);
    assert!(matches!(session.run_all([(id, &[1])]), Err(Error::Poisoned(name)) if name == "cache"));
    workspace.reset(&state)?;
    session.run_all([(id, &[1])])?;
    assert_eq!(workspace.read_state(&state)?.to_vec::<f32>()?, [0., 0., 7., 7.]);
    Ok(())
}

#[test]
fn state_is_updated_away_from_its_home_and_comes_back() -> opdock::Result<()> {
    let (state, workspace) = (State::zeros(DType::F32, [2, 2])?, workspace(json!([{}, {}])));
    for (row, device, copies) in [(0, "mock:0", 0), (1, "mock:1", 2)] {
        let (mut graph, _, id, new) = update(&state);
        graph.pin(new, device)?;
        let plan = workspace.plan(&graph, [])?;
        assert_eq!(plan.copies().len(), copies);
        plan.compile()?.run_all([(id, &[row])])?;
    }
    assert_eq!(workspace.read_state(&state)?.to_vec::<f32>()?, [7.0; 4]);
    Ok(())
}

#[test]
fn a_cancelled_session_stays_usable() -> opdock::Result<()> {
    let workspace = cpu();
    let (graph, x, y) = layers(&[array(1, &[8, 8]).into()], 1);
    let plan = workspace.plan(&graph, [y])?;
    assert!(matches!(plan.compile_with(|_| workspace.canceller().cancel()), Err(Error::Cancelled)));
    workspace.canceller().resume();
    let mut session = plan.compile()?;
    let expected = session.run_all([(x, &[1f32; 8])])?;
    workspace.canceller().cancel();
    assert!(matches!(session.run_all([(x, &[1f32; 8])]), Err(Error::Cancelled)));
    workspace.canceller().resume();
    assert_eq!(session.run_all([(x, &[1f32; 8])])?, expected);
    Ok(())
}

#[test]
fn mistakes_say_what_and_where() -> opdock::Result<()> {
    let mut graph = Graph::new();
    let (w, x) =
        (graph.input("w", DType::F32, [1536, 576]), graph.input("x", DType::F32, [4, 512]));
    let message = graph.named("blk.3.ffn_up").mul_mat(w, x).unwrap_err().to_string();
    assert_eq!(
        message,
        "mul_mat \"blk.3.ffn_up\": w is [1536, 576] but x is [4, 512]; their last axes must match"
    );
    assert_error(Graph::new().neg(x), &["another graph"]);
    let huge = graph.input("huge", DType::F32, [usize::MAX, 0, usize::MAX]);
    assert_error(graph.neg(huge), &["too large"]);

    let y = graph.neg(x)?;
    let mut session = cpu().plan(&graph, [y])?.compile()?;
    assert_error(session.run_all::<Array>([]), &["\"x\" has not been given"]);
    assert_error(session.run_all([(x, &[0i32; 2048])]), &["f32[4, 512]", "2048 i32"]);
    assert_error(session.run_all([(x, &[0f32; 3])]), &["f32[4, 512]", "3 f32"]);
    graph.pin(y, "cuda")?;
    assert_error(cpu().plan(&graph, [y]), &["pinned to \"cuda:0\"", "cpu:0"]);
    Ok(())
}

#[test]
fn a_computed_constant_is_made_when_it_is_loaded_and_not_when_it_is_planned() -> opdock::Result<()>
{
    let (made, calls) = std::sync::mpsc::channel();
    let constant =
        opdock::Constant::computed(opdock::TensorType::new(DType::F32, [2]), move |bytes| {
            bytes.copy_from_slice(bytemuck::bytes_of(&[1f32, -2.0]));
            made.send(()).unwrap();
        })?;
    let (workspace, mut graph) = (cpu(), Graph::new());
    let x = graph.constant("x", constant);
    let y = graph.neg(x)?;
    let _plan = workspace.plan(&graph, [y])?;
    assert_eq!(calls.try_iter().count(), 0);
    for _ in 0..2 {
        assert_eq!(evaluate(&workspace, &graph, &[y]), [[-1.0, 2.0]]);
    }
    assert_eq!(calls.try_iter().count(), 1);
    Ok(())
}
