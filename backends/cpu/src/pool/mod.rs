//! Runs a list of steps on the caller and a rayon pool, with work stealing and no barrier.
//!
//! Every task ever run has a ticket, counted up from zero. A step's tickets are cut into one
//! contiguous share for each thread, so that each streams through its own part of the weights. A
//! thread takes its share, then what is left of the others'. The next step starts when the count
//! of finished tasks reaches this step's last ticket. Nothing ever waits for a *thread*: one that
//! is asleep or descheduled holds no one up, and finds its tickets gone when it returns.
//!
//! Helpers linger for a moment after a run, so the runs of a generation loop reach them with no
//! system call. Then they sleep. Each is one lasting job of rayon's, so waking it allocates nothing.

mod ahead;

use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

pub use self::ahead::Ahead;
use self::ahead::Fetcher;
use crate::scratch::{Line, Scratch};

/// How long a helper waits for another run before it sleeps.
const LINGER: Duration = Duration::from_millis(2);
/// Polls before a waiting thread starts to yield its core, if each thread has a core.
const SPINS: u32 = 1000;
/// A thread takes this fraction of what is left of a share at once: few atomic operations while
/// much is left, and single tasks at the end.
const BITE: u64 = 4;

/// An index, in a tensor of ids or ranges, that is out of range.
#[derive(Clone, Copy, Debug)]
pub struct BadIndex {
    /// The index.
    pub index: i64,
    /// The extent that it indexes.
    pub extent: usize,
}

/// Does the tasks that it draws, and stops at the first bad index.
pub type Body = dyn Fn(&mut Tasks, Scratch) -> Result<(), BadIndex> + Send + Sync;

/// Independent tasks, all of which finish before the next step's begin.
pub struct Step {
    /// How many tasks there are.
    pub tasks: usize,
    /// Called at most once on each thread.
    pub body: Box<Body>,
    /// What to fetch while waiting for it.
    pub ahead: Ahead,
}

/// The tasks that are a thread's own.
fn share(tasks: usize, thread: usize, threads: usize) -> Range<usize> {
    (tasks * thread).div_ceil(threads)..(tasks * (thread + 1)).div_ceil(threads)
}

/// Why a run stopped.
pub enum Failure {
    /// The step at this position met a bad index.
    BadIndex(usize, BadIndex),
    /// A step panicked.
    Panic(Box<dyn Any + Send>),
    /// The caller asked.
    Cancelled,
}

/// A counter with a cache line, and its prefetched neighbour, to itself.
#[derive(Default)]
#[repr(align(128))]
struct Counter(AtomicU64);

/// The tasks of one step that one thread gets, by index.
pub struct Tasks<'a> {
    shared: &'a Shared,
    tickets: Range<u64>,
    thread: usize,
    /// How many shares this thread has found empty.
    emptied: usize,
    /// Tasks that are drawn but not yet handed out.
    held: Range<usize>,
    drawn: u64,
    /// Present on the caller's thread.
    cancelled: Option<&'a dyn Fn() -> bool>,
}

impl Tasks<'_> {
    /// Replaces `held` with more tasks, if any are left.
    fn draw(&mut self) -> bool {
        let (cursors, base) = (&self.shared.cursors, self.tickets.start);
        while self.emptied < cursors.len() {
            let owner = (self.thread + self.emptied) % cursors.len();
            let tasks = share((self.tickets.end - base) as usize, owner, cursors.len());
            let (start, end) = (base + tasks.start as u64, base + tasks.end as u64);
            let bite = |cursor: u64| {
                cursor.max(start)..cursor.max(start) + (end - cursor.max(start)).div_ceil(BITE)
            };
            let advance = |cursor: u64| (cursor < end).then(|| bite(cursor).end);
            if start < end
                && let Ok(cursor) = cursors[owner].0.fetch_update(Relaxed, Relaxed, advance)
            {
                let tickets = bite(cursor);
                self.drawn += tickets.end - tickets.start;
                self.held = (tickets.start - base) as usize..(tickets.end - base) as usize;
                return true;
            }
            self.emptied += 1;
        }
        false
    }
}

impl Iterator for Tasks<'_> {
    type Item = usize;

    #[inline(never)]
    fn next(&mut self) -> Option<usize> {
        if self.cancelled.is_some_and(|cancelled| cancelled()) {
            self.shared.fail(Failure::Cancelled);
        }
        if self.shared.failed.load(Relaxed) || (self.held.is_empty() && !self.draw()) {
            return None;
        }
        self.held.next()
    }
}

/// A run: its steps and the first of its tickets.
#[derive(Clone)]
struct Run {
    steps: Arc<[Step]>,
    first_ticket: u64,
}

struct Shared {
    /// For each share, the ticket after the last one drawn from it.
    cursors: Box<[Counter]>,
    finished: Counter,
    /// How many runs have been put in `run`.
    published: Counter,
    run: Mutex<Option<Run>>,
    /// Helpers that wait on `alarm` for a run, or for the pool to close.
    asleep: AtomicUsize,
    alarm: Condvar,
    closed: Mutex<bool>,
    /// [`SPINS`], or none where the thread that is waited for may need this very core.
    spins: u32,
    failed: AtomicBool,
    failure: Mutex<Option<Failure>>,
    /// Each thread's own memory.
    scratch: Box<[Mutex<Vec<Line>>]>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Shared {
    /// Spins, then yields, until `ready`.
    fn wait_until(&self, mut ready: impl FnMut() -> bool) {
        let mut polls = 0;
        while !ready() {
            if polls < self.spins {
                polls += 1;
                std::hint::spin_loop();
            } else {
                std::thread::yield_now();
            }
        }
    }

    fn fail(&self, failure: Failure) {
        lock(&self.failure).get_or_insert(failure);
        self.failed.store(true, Relaxed);
    }

    /// Takes part in a run until it is over. A body is called only while this thread holds one
    /// of its tickets, so never after the run has returned to its caller.
    fn work(&self, run: &Run, thread: usize, cancelled: Option<&dyn Fn() -> bool>) {
        let mut memory = lock(&self.scratch[thread]);
        let (mut end, mut fetcher) = (run.first_ticket, Fetcher::default());
        for (position, step) in run.steps.iter().enumerate() {
            let tickets = end..end + step.tasks as u64;
            end = tickets.end;
            // A lone task stays with the caller, whose cache holds the last one's result.
            if step.tasks > 1 || thread == 0 {
                let mut tasks = Tasks {
                    shared: self,
                    tickets,
                    thread,
                    emptied: 0,
                    held: 0..0,
                    drawn: 0,
                    cancelled,
                };
                if tasks.draw() {
                    self.run_body(step, position, &mut tasks, Scratch::new(&mut memory));
                    self.finished.0.fetch_add(tasks.drawn, Release);
                }
            }
            let is_finished = || self.finished.0.load(Acquire) >= end;
            fetcher.aim(&run.steps, position, thread);
            while fetcher.fetch() && !is_finished() {}
            self.wait_until(is_finished);
        }
    }

    /// After a failure the remaining tickets are still drawn and counted, so no thread hangs.
    fn run_body(&self, step: &Step, position: usize, tasks: &mut Tasks, scratch: Scratch) {
        if !self.failed.load(Relaxed) {
            match catch_unwind(AssertUnwindSafe(|| (step.body)(tasks, scratch))) {
                Ok(Ok(())) => {}
                Ok(Err(index)) => self.fail(Failure::BadIndex(position, index)),
                Err(payload) => self.fail(Failure::Panic(payload)),
            }
        }
        while tasks.draw() {}
    }

    /// A helper's life.
    fn help(&self, thread: usize) {
        loop {
            let seen = self.published.0.load(Acquire);
            let run = lock(&self.run).clone();
            if let Some(run) = run {
                self.work(&run, thread, None);
            }
            let deadline = Instant::now() + LINGER;
            let has_news = || self.published.0.load(SeqCst) != seen;
            self.wait_until(|| has_news() || Instant::now() > deadline);
            if !has_news() {
                self.asleep.fetch_add(1, SeqCst);
                let is_idle = |closed: &mut bool| !*closed && !has_news();
                let closed = self.alarm.wait_while(lock(&self.closed), is_idle);
                self.asleep.fetch_sub(1, Relaxed);
                if *closed.unwrap_or_else(PoisonError::into_inner) {
                    return;
                }
            }
        }
    }
}

/// The threads of a device.
pub struct Pool {
    shared: Arc<Shared>,
    /// All threads but the caller's.
    helpers: Option<rayon::ThreadPool>,
    scratch_lines: usize,
}

impl Pool {
    /// A pool in which the caller of [`Pool::run`] is one of `threads`.
    pub fn new(threads: usize) -> Result<Self, rayon::ThreadPoolBuildError> {
        let builder = rayon::ThreadPoolBuilder::new().thread_name(|i| format!("opdock-cpu-{i}"));
        let helpers =
            (threads > 1).then(|| builder.num_threads(threads - 1).build()).transpose()?;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let shared = Shared {
            cursors: (0..threads).map(|_| Counter::default()).collect(),
            finished: Counter::default(),
            published: Counter::default(),
            run: Mutex::default(),
            asleep: AtomicUsize::new(0),
            alarm: Condvar::new(),
            closed: Mutex::new(false),
            spins: if threads <= cores { SPINS } else { 0 },
            failed: AtomicBool::new(false),
            failure: Mutex::default(),
            scratch: (0..threads).map(|_| Mutex::default()).collect(),
        };
        let shared = Arc::new(shared);
        if let Some(helpers) = &helpers {
            let shared = Arc::clone(&shared);
            helpers.spawn_broadcast(move |helper| shared.help(1 + helper.index()));
        }
        Ok(Self { shared, helpers, scratch_lines: 0 })
    }

    /// Gives every thread at least `bytes` of scratch from now on.
    pub fn reserve_scratch(
        &mut self,
        bytes: usize,
    ) -> Result<(), std::collections::TryReserveError> {
        let lines = bytes.div_ceil(size_of::<Line>());
        if lines > self.scratch_lines {
            for memory in &self.shared.scratch {
                let mut memory = lock(memory);
                let missing = lines.saturating_sub(memory.len());
                memory.try_reserve_exact(missing)?;
                memory.resize(lines, Line::default());
            }
            self.scratch_lines = lines;
        }
        Ok(())
    }

    /// Runs the steps in order. `cancelled` is polled between tasks.
    pub fn run(
        &mut self,
        steps: &Arc<[Step]>,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<(), Failure> {
        let shared = &self.shared;
        let run = Run { steps: Arc::clone(steps), first_ticket: shared.finished.0.load(Relaxed) };
        if self.helpers.is_some() && steps.iter().any(|step| step.tasks > 1) {
            *lock(&shared.run) = Some(run.clone());
            shared.published.0.fetch_add(1, SeqCst);
            if shared.asleep.load(SeqCst) > 0 {
                // A helper that holds the lock may have looked for news, and not yet be waiting.
                drop(lock(&shared.closed));
                shared.alarm.notify_all();
            }
        }
        shared.work(&run, 0, Some(cancelled));
        shared.failed.store(false, Relaxed);
        lock(&shared.failure).take().map_or(Ok(()), Err)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        *lock(&self.shared.closed) = true;
        self.shared.alarm.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(tasks: usize, task: impl Fn(usize) + Send + Sync + 'static) -> Step {
        let body = move |tasks: &mut Tasks, _: Scratch| {
            tasks.for_each(&task);
            Ok(())
        };
        Step { tasks, body: Box::new(body), ahead: Ahead::default() }
    }

    #[test]
    fn every_task_runs_once_and_after_the_step_before() {
        for threads in [1, 2, 7] {
            let done = Arc::new(AtomicUsize::new(0));
            let counts = [5, 0, 1, 100, 2, 1, 33];
            let total: usize = counts.iter().sum();
            let steps = counts.iter().scan(0, |before, &count| {
                let (done, allowed) = (Arc::clone(&done), *before..*before + count);
                *before += count;
                Some(step(count, move |_| {
                    assert!(allowed.contains(&(done.fetch_add(1, Relaxed) % total)));
                }))
            });
            let (steps, mut pool) = (steps.collect(), Pool::new(threads).unwrap());
            for _ in 0..200 {
                assert!(pool.run(&steps, &|| false).is_ok());
            }
            assert_eq!(done.load(Relaxed), 200 * total);
        }
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn an_idle_pool_uses_no_processor_time() {
        let mut pool = Pool::new(4).unwrap();
        // Each of four tasks waits for the others, so each has a thread of its own.
        let (all, found) = (std::sync::Barrier::new(4), Arc::new(Mutex::new(Vec::new())));
        let (caller, list) = (std::thread::current().id(), Arc::clone(&found));
        let meet = step(4, move |_| {
            if std::thread::current().id() != caller {
                lock(&list).push(std::fs::canonicalize("/proc/thread-self"));
            }
            all.wait();
        });
        assert!(pool.run(&[meet].into(), &|| false).is_ok());
        let folders = lock(&found);
        // A thread that ran, or even woke, between two looks has another count of switches.
        let look = || -> Vec<String> {
            let status = |folder: &Result<std::path::PathBuf, _>| {
                std::fs::read_to_string(folder.as_ref().unwrap().join("status")).unwrap()
            };
            let text: String = folders.iter().map(status).collect();
            let wanted = |line: &&str| line.starts_with("State") || line.contains("ctxt_switches");
            text.lines().filter(wanted).map(String::from).collect()
        };
        let stays_asleep = |_| {
            let before = look();
            std::thread::sleep(Duration::from_millis(200));
            before == look() && before.iter().filter(|line| line.contains("sleeping")).count() == 3
        };
        assert!(pool.run(&[step(64, |_| {})].into(), &|| false).is_ok());
        assert!((0..100).any(stays_asleep), "{:?}", look());
    }

    #[test]
    fn a_panic_or_a_cancellation_ends_the_run_and_spares_the_pool() {
        let mut pool = Pool::new(4).unwrap();
        let faulty = [step(64, |task| assert_ne!(task, 63)), step(8, |_| {})].into();
        assert!(matches!(pool.run(&faulty, &|| false), Err(Failure::Panic(_))));
        let sound = [step(1, |_| {}), step(64, |_| {})].into();
        assert!(matches!(pool.run(&sound, &|| true), Err(Failure::Cancelled)));
        assert!(pool.run(&sound, &|| false).is_ok());
    }
}
