//! Sizes that overflow, that no machine has, or that change after they are checked.

use std::cell::Cell;

use opdock::{Array, Attrs, Constant, DType, Data, Error, Graph};
use opdock::{Policy, Registry, State, TensorType};
use opdock_models::{Checkpoint, ContextOptions, Model};
use opdock_tests::gguf::Gguf;
use opdock_tests::{fuzz, opdock};

use crate::assert_refused;

/// 256 TiB: the largest valid tensor, and more than a process can address.
fn largest() -> TensorType {
    TensorType::new(DType::F32, [1 << 46])
}

fn cpu() -> opdock::Workspace {
    let registry: Registry = fuzz::builder().search(false).build().unwrap();
    registry.workspace(&Policy::default().with_devices(["cpu"])).unwrap()
}

#[test]
fn extents_whose_product_wraps_are_refused_everywhere() {
    for shape in [vec![1 << 32, 1 << 32], vec![usize::MAX, usize::MAX], vec![0, 1 << 63, 2]] {
        let ty = TensorType::new(DType::F32, shape.clone());
        assert_refused(Array::new::<f32>(shape.clone(), &[]), "too large");
        assert_refused(Array::from_bytes(ty.clone(), Vec::new()), "too large");
        assert_refused(Array::zeros(ty.clone()), "too large");
        assert_refused(Constant::borrowed(ty.clone(), Vec::new()), "too large");
        assert_refused(Constant::computed(ty, |_| ()), "too large");
        assert_refused(State::zeros(DType::F32, shape.clone()), "too large");
        let mut graph = Graph::new();
        let x = graph.input("x", DType::F32, shape);
        assert_refused(graph.neg(x), "too large");
        assert_refused(cpu().plan(&graph, [x]), "too large");
        assert_refused(graph.gradients(x, &[x]), "too large");
    }
}

#[test]
fn a_mapped_constant_lies_inside_its_file() {
    let file = tempfile::tempfile().unwrap();
    file.set_len(64).unwrap();
    // SAFETY: the file has no name, so nothing else can change it.
    let map = std::sync::Arc::new(unsafe { memmap2::Mmap::map(&file) }.unwrap());
    // SAFETY: it is a shared mapping of a file.
    let at = |offset| unsafe { Constant::mapped(DType::F32, [4], map.clone(), offset) };
    assert_eq!(at(48).unwrap().as_bytes(), [0; 16]);
    for offset in [49, usize::MAX - 15, usize::MAX] {
        assert_refused(at(offset), "runs past the file's 64 bytes");
    }
}

#[test]
fn more_memory_than_there_is_is_an_error() {
    let workspace = cpu();
    let computed = Constant::computed(largest(), |_| unreachable!("there is no memory")).unwrap();
    let state = State::zeros(DType::F32, largest().shape).unwrap();
    assert!(matches!(Array::zeros(largest()), Err(Error::NoRoom(_))));
    assert!(matches!(workspace.read_state(&state), Err(Error::NoRoom(_))));
    assert!(matches!(workspace.write_state(&state, &computed), Err(Error::NoRoom(_))));

    let mut graph = Graph::new();
    let filled = graph.fill(largest().shape.into(), 1.0, DType::F32).unwrap();
    let input = graph.input("x", DType::F32, largest().shape);
    for value in [filled, input, graph.constant("w", computed), graph.state("s", &state)] {
        let sum = graph.sum(value).unwrap();
        assert!(workspace.plan(&graph, [sum]).and_then(|plan| plan.compile()).is_err());
    }
}

#[test]
fn a_gradient_costs_the_host_little_whatever_the_extents() {
    let gradient = |op: &str, shapes: &[&[usize]], attrs: Attrs| {
        let mut graph = Graph::new();
        let input = |&shape: &&[usize]| graph.input("x", DType::F32, shape);
        let floats = Vec::from_iter(shapes.iter().map(input));
        let mut inputs = Vec::from_iter(floats.iter().copied().map(Some));
        if op == "rope" {
            inputs.insert(1, Some(graph.input("positions", DType::I32, [1])));
        }
        let loss = graph.node(op, &inputs, &attrs).and_then(|y| graph.sum(y)).unwrap();
        let gradients = graph.gradients(loss, &floats)?;
        cpu().plan(&graph, gradients)
    };
    let resize = Attrs::new().with("size", vec![1i64, 1 << 22]).with("mode", "nearest");
    assert_refused(gradient("upscale", &[&[1, 1, 1, 1 << 22]], resize), "a tensor is 64.0 TiB");
    let (base, vast) = (Attrs::new().with("base", 1e4), 1 << 40);
    assert_refused(gradient("rope", &[&[1, 1, vast], &[vast / 2]], base), "TiB");

    let convolution = |taps| gradient("ssm_conv", &[&[1, taps], &[1, taps]], Attrs::new());
    assert!(convolution(1024).is_ok());
    assert_refused(convolution(vast), "more than 1,024 taps");
    let (rows, gates) = (&[vast, 1, 1][..], &[vast, 1][..]);
    let net = gradient("gated_delta_net", &[rows, rows, rows, gates, gates, &[1; 3]], Attrs::new());
    assert_refused(net, "more than 65,536 tokens");
}

/// Has the right size when it is first asked, and is longer after that.
struct Growing(Cell<usize>);

impl Data for Growing {
    fn dtype(&self) -> Option<DType> {
        None
    }

    fn as_bytes(&self) -> &[u8] {
        &[0x40; 4096][..self.0.replace(4096)]
    }
}

#[test]
fn data_that_grows_after_its_check_overwrites_nothing() {
    let (workspace, mut graph) = (cpu(), Graph::new());
    let state = State::zeros(DType::I32, [1]).unwrap();
    let [a, b] = ["a", "b"].map(|name| graph.input(name, DType::I32, [1]));
    let kept = graph.state("s", &state);
    let y = graph.concat(a, b, 0).and_then(|both| graph.concat(both, kept, 0)).unwrap();
    let mut session = workspace.plan(&graph, [y]).unwrap().compile().unwrap();
    workspace.write_state(&state, &Growing(4.into())).unwrap();
    let mut run = session.start();
    run.write(b, &[7i32]).unwrap();
    run.write(a, &Growing(4.into())).unwrap();
    run.execute().unwrap();
    assert_eq!(run.get(y).unwrap().to_vec::<i32>().unwrap(), [0x4040_4040, 7, 0x4040_4040]);
}

#[test]
fn a_context_of_any_size_is_made_or_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = Gguf::tiny_llama().write(&folder, "m.gguf");
    let model = Model::new(Checkpoint::open(path).unwrap()).unwrap();
    let usual = ContextOptions::default().with_length(8);
    for huge in [1 << 31, 1 << 48, usize::MAX] {
        let context = |options| model.context(cpu(), options);
        assert_refused(context(usual.with_length(huge)), "a cache holds");
        assert_refused(context(usual.with_sequences(huge)), "sequences");
        let mut context = context(usual.with_batch(huge).with_top_k(huge)).unwrap();
        assert_eq!(context.feed_top(0, &[1, 2]).unwrap().len(), 259);
        assert_refused(context.feed(huge, &[1]), "no sequence");
        assert_refused(context.describe_step(huge, &[1]), "do not fit");
    }
}

#[test]
fn a_prompt_past_the_models_own_limit_is_told_that_limit() {
    let folder = tempfile::tempdir().unwrap();
    let model = Gguf::tiny_llama().with("llama.context_length", 16u32).write(&folder, "m.gguf");
    let run = |flags: &str, len| {
        opdock(&format!("run --device cpu --raw -n 1 {flags}"))
            .flag("-m", &model)
            .arg("x".repeat(len))
    };
    run("", 20).fails_with(&["20 tokens", "the model's own limit is 16"]);
    run("--context 8", 20).fails_with(&["context of 8", "the model's own limit is 16"]);
    run("--context 8", 12).fails_with(&["12 tokens", "context of 8", "raise it with --context"]);
    run("--context 18", 20).fails_with(&["context of 18", "raise it with --context"]);
    run("--context 32", 20).succeeds();
}
