//! A piece of work that makes every call of the ABI and its extensions.

use std::io::Write;
use std::sync::Arc;

use opdock::{Array, Attrs, Constant, DType, Graph, Policy, ProfileMode, Registry, Result, Value};

const LEN: usize = 64;

/// Runs `op` on a device, between other nodes on `mock:0`.
pub struct Work<'a> {
    pub device: &'a str,
    /// `relu` or `exp`.
    pub op: &'a str,
    /// How often each stage is tried, on the same workspace, plan or session.
    pub attempts: usize,
}

fn values(step: f32) -> Vec<f32> {
    (0..LEN).map(|at| (at as f32 * step).sin()).collect()
}

fn mapped(values: &[f32]) -> Result<Constant> {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&Array::new([LEN], values)?.into_bytes()).unwrap();
    // SAFETY: the file has no name, so nothing else can change it.
    unsafe { Constant::mapped(DType::F32, [LEN], Arc::new(memmap2::Mmap::map(&file).unwrap()), 0) }
}

impl Work<'_> {
    /// Gives the first error. A wrong result, or a time that is none, fails the test.
    pub fn run(&self, registry: &Registry) -> Result<()> {
        for op in registry.own_ops().iter().filter(|_| self.device != "mock") {
            let mut graph = registry.graph();
            let x = Some(graph.input("x", DType::F32, [LEN]));
            self.attempt(|| graph.node(op.schema().name, &[x, x], &Attrs::new()))?;
            self.attempt(|| op.decompose(&mut graph, &[x, x], &Attrs::new()))?;
        }
        let (graph, x, outputs) = self.graph()?;
        for profile in [None, Some(ProfileMode::Serial)] {
            let mut policy =
                Policy::default().with_devices([self.device, "mock"]).with_explain(true);
            policy.profile = profile;
            let workspace = registry.workspace(&policy)?;
            let plan = self.attempt(|| workspace.plan(&graph, outputs))?;
            assert!(plan.seconds().is_some_and(f64::is_finite), "{plan}");
            let mut session = self.attempt(|| plan.compile())?;
            for input in [values(0.1), values(0.2)] {
                self.check(&input, self.attempt(|| session.run([(x, &input)]))?);
            }
            let spans = workspace.take_profile();
            let device = format!("{}:0", self.device);
            let is_timed = spans
                .iter()
                .flat_map(|span| &span.groups)
                .any(|group| group.device == device && group.ops != ["copy"]);
            assert_eq!(is_timed, profile.is_some(), "{spans:?}");
            let mut times = spans.iter().flat_map(|span| [span.start, span.seconds]);
            assert!(times.all(|time| (0.0..1e9).contains(&time)), "{spans:?}");
        }
        Ok(())
    }

    /// The same work, on `mock:0` alone.
    pub fn run_on_the_mock(registry: &Registry) {
        Work { device: "mock", op: "exp", attempts: 1 }.run(registry).unwrap();
    }

    fn attempt<T>(&self, mut stage: impl FnMut() -> Result<T>) -> Result<T> {
        (1..self.attempts).fold(stage(), |outcome, _| outcome.or_else(|_| stage()))
    }

    /// Its input, and op(op(x) + op(x²)), op of a matrix to pack, and op of a vector to import. Other
    /// splits run between op(x) and its use, so it is read asynchronously.
    pub fn graph(&self) -> Result<(Graph, Value, [Value; 3])> {
        let mut graph = Graph::new();
        let node = |graph: &mut Graph, device, op, inputs: &[Value]| {
            let y =
                graph.node(op, &Vec::from_iter(inputs.iter().map(|&x| Some(x))), &Attrs::new())?;
            graph.pin(y, device).map(|()| y)
        };
        let x = graph.input("x", DType::F32, [LEN]);
        let matrix = graph.constant("matrix", Array::new([2, LEN / 2], &values(0.3))?);
        let vector = graph.constant("vector", mapped(&values(0.4))?);
        let first = node(&mut graph, self.device, self.op, &[x])?;
        let square = node(&mut graph, "mock", "mul", &[x, x])?;
        let second = node(&mut graph, self.device, self.op, &[square])?;
        let sum = node(&mut graph, "mock", "add", &[first, second])?;
        let [a, b, c] = [sum, matrix, vector].map(|x| node(&mut graph, self.device, self.op, &[x]));
        Ok((graph, x, [a?, b?, c?]))
    }

    pub fn check(&self, input: &[f32], results: [Array; 3]) {
        let op = |x: f32| if self.op == "exp" { x.exp() } else { x.max(0.0) };
        let sums = input.iter().map(|&x| op(x) + op(x * x)).collect();
        for (found, operands) in results.into_iter().zip([sums, values(0.3), values(0.4)]) {
            for (found, x) in found.to_vec::<f32>().unwrap().into_iter().zip(operands) {
                assert!((found - op(x)).abs() <= 1e-4 * op(x), "{found} is not {}", op(x));
            }
        }
    }
}
