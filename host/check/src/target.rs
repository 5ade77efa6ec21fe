//! Runs a case on one device, through the same planner as any other graph.

use std::collections::HashMap;

use opdock::{Error, ErrorKind, Graph, Policy, Precision, Registry, Result, Session, State, Value};

use crate::case::{Case, Id, Node, Role};
use crate::judge::judge;
use crate::oracle::Array;
use crate::{POISON, Verdict};

/// One case in so many runs on other inputs first, as a compiled plan is replayed.
const REPLAY_EVERY: usize = 8;

/// A device under test.
pub struct Target<'a> {
    registry: &'a Registry,
    policy: Policy,
}

/// A case as a graph.
struct Built {
    graph: Graph,
    values: HashMap<Id, Value>,
    /// The storage of each input, and its bytes.
    inputs: Vec<(Value, Vec<u8>)>,
    states: Vec<State>,
}

impl Built {
    fn new(mut graph: Graph, case: &Case, data: &[(Id, Array)]) -> Result<Self> {
        let (mut values, mut inputs, mut states) = (HashMap::new(), Vec::new(), Vec::new());
        for (leaf, (id, array)) in case.leaves.iter().zip(data) {
            let (name, Array { ty, bytes }) = (format!("t{id}"), leaf.layout.store(array.clone()));
            let storage = match leaf.role {
                Role::Input => {
                    inputs.push((graph.input(&name, ty.dtype, ty.shape), bytes));
                    inputs[inputs.len() - 1].0
                }
                Role::Constant => graph.constant(&name, opdock::Array::from_bytes(ty, bytes)?),
                Role::State => {
                    states.push(State::new(opdock::Array::from_bytes(ty, bytes)?));
                    graph.state(&name, &states[states.len() - 1])
                }
            };
            values.insert(*id, leaf.layout.view(storage, array, |op| graph.op(op))?);
        }
        for node in case.device_nodes() {
            let operands = Vec::from_iter(node.inputs.iter().map(|id| id.map(|id| values[&id])));
            let first = graph.named(node.name()).node(node.op, &operands, &node.attrs)?;
            for (index, &id) in node.results.iter().enumerate() {
                values.insert(id, graph.result(first, index)?);
            }
        }
        Ok(Self { graph, values, inputs, states })
    }

    /// Runs once with these bytes for the inputs. The outer error is a damaged guard or device; the
    /// inner one is the run's own, which a case may expect.
    fn run<'b>(
        &self,
        session: &mut Session,
        outputs: &[Id],
        inputs: impl Iterator<Item = &'b Vec<u8>>,
    ) -> Result<Result<HashMap<Id, Array>>> {
        let mut run = session.start();
        for ((input, _), bytes) in self.inputs.iter().zip(inputs) {
            run.write(*input, bytes)?;
        }
        let results = run.execute().and_then(|()| {
            let read = |&id: &Id| {
                let ty = self.graph.ty(self.values[&id])?.clone();
                let mut bytes = vec![POISON; ty.bytes()];
                run.read(self.values[&id], &mut bytes)?;
                Ok((id, Array { ty, bytes }))
            };
            outputs.iter().map(read).collect()
        });
        let finished = run.finish();
        run.check_guards()?;
        Ok(finished.and(results))
    }
}

impl<'a> Target<'a> {
    /// The device with this id.
    pub fn new(registry: &'a Registry, device: &str) -> Self {
        Self { registry, policy: Policy::default().with_devices([device]).with_guard(true) }
    }

    /// The same device, under these [limits](Policy::memory_limits).
    #[must_use]
    pub fn with_memory_limits(mut self, limits: Vec<(String, usize)>) -> Self {
        self.policy.memory_limits = limits;
        self
    }

    /// Runs a case and judges it.
    pub fn check(&self, case: &Case) -> Verdict {
        self.check_with(case, || ())
    }

    /// As [`Self::check`], and calls `ran` once the device's part is over.
    pub(crate) fn check_with(&self, case: &Case, ran: impl FnOnce()) -> Verdict {
        self.try_check(case, ran).unwrap_or_else(|error| match error {
            Error::Unsupported { op, mut refusals, .. } => {
                Verdict::Unsupported(format!("{op}: {}", refusals.pop().unwrap_or_default().1))
            }
            Error::NoRoom(_) => Verdict::Unsupported(error.to_string()),
            // For a small case, it said that it had room and that it takes the nodes.
            Error::Plugin { kind: ErrorKind::OutOfMemory, .. } if case.group == "large" => {
                Verdict::Unsupported(error.to_string())
            }
            _ => Verdict::failed(case, error),
        })
    }

    fn try_check(&self, case: &Case, ran: impl FnOnce()) -> Result<Verdict> {
        let data = case.data(0);
        let built = Built::new(self.registry.graph(), case, &data)?;
        let workspace = self.registry.workspace(&self.policy)?;
        let plan = workspace.plan(&built.graph, case.outputs.iter().map(|id| built.values[id]))?;
        let mut session = plan.compile()?;

        if case.number % REPLAY_EVERY == REPLAY_EVERY - 1 {
            // Nothing of this run may show in the next: not its inputs, its scratch, or its error.
            let inputs =
                case.leaves.iter().zip(case.data(1)).filter(|(leaf, _)| leaf.role == Role::Input);
            let inputs: Vec<_> =
                inputs.map(|(leaf, (_, array))| leaf.layout.store(array).bytes).collect();
            let _ = built.run(&mut session, &[], inputs.iter())?;
            built.states.iter().try_for_each(|state| workspace.reset(state))?;
        }
        let run =
            built.run(&mut session, &case.outputs, built.inputs.iter().map(|(_, bytes)| bytes))?;

        let reduced = plan.nodes().iter().filter(|node| node.precision == Precision::Reduced);
        let reduced: Vec<_> = reduced.map(|node| node.name.clone()).collect();
        drop((session, plan, workspace, built));
        ran();
        let is_reduced = |node: &Node| reduced.contains(&node.name());
        Ok(judge(case, data, run.map_err(|error| error.to_string()), is_reduced))
    }
}
