//! Trains any graph. A step is two plans in one workspace: the first adds a batch's gradients to
//! their sums, and the second moves the parameters by those sums and clears them. All of that stays
//! on the devices, and only the loss comes back.
//!
//! ```
//! # fn main() -> opdock::Result<()> {
//! use opdock::train::{Objective, Optimiser, Trainer};
//! use opdock::{DType, Graph, Policy, Registry, State};
//!
//! let mut graph = Graph::new();
//! let w = graph.state("w", &State::zeros(DType::F32, [3, 2])?);
//! let x = graph.input("x", DType::F32, [1, 2]);
//! let labels = graph.constant("labels", opdock::Array::new([1], &[2i32])?);
//! let logits = graph.mul_mat(w, x)?;
//! let loss = graph.cross_entropy_loss(logits, labels)?;
//!
//! let workspace = Registry::discover()?.workspace(&Policy::default())?;
//! let objective = Objective::new(graph, loss, vec![w]);
//! let mut trainer = Trainer::new(&workspace, objective, Optimiser::default())?;
//! for _ in 0..10 {
//!     println!("{}", trainer.accumulate([(x, &[1.0f32, 0.5])])?);
//!     trainer.update(0.1)?;
//! }
//! # Ok(()) }
//! ```

mod objective;
mod optimiser;

pub use self::objective::{Objective, Parameter};
use self::optimiser::Update;
pub use self::optimiser::{Method, Optimiser};
use crate::{Data, Device, Error, MemoryUse, Plan, Progress, Result, Session, Value, Workspace};

/// A plan, compiled when it is first needed.
struct Lazy(Plan, Option<Session>);

impl Lazy {
    fn session(&mut self, report: impl FnMut(Progress)) -> Result<&mut Session> {
        match &mut self.1 {
            Some(session) => Ok(session),
            empty => Ok(empty.insert(self.0.compile_with(report)?)),
        }
    }

    /// Runs a plan whose one output is a loss.
    fn loss<'a, D: Data + ?Sized + 'a>(
        &mut self,
        inputs: impl IntoIterator<Item = (Value, &'a D)>,
    ) -> Result<f32> {
        let [loss] = self.session(|_| ())?.run(inputs)?;
        Ok(loss.to_vec()?[0])
    }
}

/// An objective and an optimiser, planned on a workspace's devices.
pub struct Trainer {
    workspace: Workspace,
    objective: Objective,
    parameters: Vec<Parameter>,
    backward: Lazy,
    update: (Lazy, Update),
    forward: Option<Lazy>,
    recomputes: bool,
    /// The updates so far. AdamW's corrections depend on it, so a checkpoint must restore it.
    pub steps: u32,
}

impl Trainer {
    /// Differentiates the objective, and plans both halves of a step. Nothing is allocated yet.
    pub fn new(workspace: &Workspace, objective: Objective, optimiser: Optimiser) -> Result<Self> {
        let parameters = objective.parameters(optimiser.moments())?;
        let update = optimiser.graph(&parameters)?;
        let (mut graph, mut loss) = objective.with_backward(&parameters, false)?;
        let recomputes = !objective.recomputable.is_empty() && {
            let best = workspace.best_device_alone();
            let plans = best.plan(&graph, [loss]).and_then(|_kept| best.plan(&update.graph, []));
            matches!(plans, Err(Error::NoRoom(_)))
        };
        if recomputes {
            (graph, loss) = objective.with_backward(&parameters, true)?;
        }
        Ok(Self {
            backward: Lazy(workspace.plan(&graph, [loss])?, None),
            update: (Lazy(workspace.plan(&update.graph, [])?, None), update),
            workspace: workspace.clone(),
            objective,
            parameters,
            forward: None,
            recomputes,
            steps: 0,
        })
    }

    /// The plans of [`accumulate`](Self::accumulate) and of [`update`](Self::update).
    pub fn plans(&self) -> [&Plan; 2] {
        [&self.backward.0, &self.update.0.0]
    }

    /// The bytes that a step holds on each device that it uses.
    pub fn memory(&self) -> Vec<(String, usize)> {
        let [backward, update] = self.plans().map(Plan::memory);
        let held = |device: &Device| {
            let on = |plan: &'_ [MemoryUse]| plan.iter().find(|x| x.device == device.id()).cloned();
            let both = || [on(backward), on(update)].into_iter().flatten();
            // The update has all the state that lasts, and both share their working memory.
            let most = |part: fn(MemoryUse) -> usize| both().map(part).max();
            let weights: usize = both().map(|used| used.weights).sum();
            Some((device.id().to_owned(), weights + most(|x| x.state)? + most(|x| x.working)?))
        };
        self.workspace.devices().filter_map(held).collect()
    }

    /// Whether the best device lacked the memory to keep [`Objective::recomputable`].
    pub fn recomputes(&self) -> bool {
        self.recomputes
    }

    /// What is trained. [`Workspace::read_state`] and [`Workspace::write_state`] reach each part,
    /// for a checkpoint, or to average gradients with other processes.
    pub fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    /// Loads the weights and compiles a step ahead of time.
    pub fn prepare(&mut self, report: impl FnMut(Progress)) -> Result<()> {
        self.backward.session(report)?;
        self.update.0.session(|_| ()).map(drop)
    }

    /// Adds this batch's gradients to their sums, and gives its loss.
    pub fn accumulate<'a, D: Data + ?Sized + 'a>(
        &mut self,
        inputs: impl IntoIterator<Item = (Value, &'a D)>,
    ) -> Result<f32> {
        self.backward.loss(inputs)
    }

    /// Makes every sum zero. An [`accumulate`](Self::accumulate) that fails or is cancelled as it runs
    /// poisons the sums until then.
    pub fn clear_gradients(&mut self) -> Result<()> {
        self.parameters.iter().try_for_each(|parameter| self.workspace.reset(&parameter.gradient))
    }

    /// Moves the parameters by the summed gradients, at this learning rate, and clears the sums.
    pub fn update(&mut self, rate: f32) -> Result<()> {
        let (plan, inputs) = &mut self.update;
        let mut run = plan.session(|_| ())?.start();
        run.write(inputs.rate, &[rate])?;
        run.write(inputs.step, &[i64::from(self.steps) + 1])?;
        run.execute()?;
        run.finish()?;
        self.steps += 1;
        Ok(())
    }

    /// A batch's loss, with no gradients.
    pub fn evaluate<'a, D: Data + ?Sized + 'a>(
        &mut self,
        inputs: impl IntoIterator<Item = (Value, &'a D)>,
    ) -> Result<f32> {
        let forward = match &mut self.forward {
            Some(forward) => forward,
            empty => {
                let (graph, loss) = self.objective.forward()?;
                empty.insert(Lazy(self.workspace.plan(&graph, [loss])?, None))
            }
        };
        forward.loss(inputs)
    }
}
