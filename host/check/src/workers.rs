//! Runs cases in child processes, so that a plugin that crashes or hangs fails only that case.
//!
//! A worker reads a case's id from each line of its standard input, and answers on its standard
//! output. It is replaced after any failure but a wrong result, since it may then be damaged.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Write};
use std::ops::Range;
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::{Case, Target, Verdict};

/// Tells a worker's answers from whatever a plugin or a driver prints.
const MARK: &str = "opdock-check:";

/// The least time that a worker has to start, and to end.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
enum Message {
    Ready,
    /// The device is done, and its guards are intact. Only the oracle's work is left, which has no deadline.
    Ran,
    Done(Verdict),
}

/// Is a worker for these cases, until standard input ends.
pub fn serve(target: &Target, cases: &[Case]) -> io::Result<()> {
    let send = |message| writeln!(io::stdout(), "{MARK}{}", serde_json::to_string(&message)?);
    let by_id: HashMap<_, _> = cases.iter().map(|case| (case.id(), case)).collect();
    send(Message::Ready)?;
    for id in io::stdin().lines() {
        let id = id?;
        let case =
            by_id.get(&id).ok_or_else(|| io::Error::other(format!("there is no case {id}")))?;
        let mut sent = Ok(());
        let verdict = target.check_with(case, || sent = send(Message::Ran));
        sent.and(send(Message::Done(verdict)))?;
    }
    Ok(())
}

struct Worker {
    child: Child,
    messages: Receiver<Message>,
}

impl Worker {
    fn start(mut command: Command) -> io::Result<Self> {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (sender, messages) = mpsc::channel();
        let lines = BufReader::new(child.stdout.take().expect("it is piped")).split(b'\n');
        thread::spawn(move || {
            let parse = |line: Vec<u8>| {
                serde_json::from_str(String::from_utf8_lossy(&line).split_once(MARK)?.1).ok()
            };
            lines
                .map_while(Result::ok)
                .filter_map(parse)
                .try_for_each(|message| sender.send(message))
        });
        let mut worker = Self { child, messages };
        worker
            .receive(PATIENCE)
            .map_err(|cause| io::Error::other(format!("a worker did not start: {cause}")))?;
        Ok(worker)
    }

    fn receive(&mut self, timeout: Duration) -> Result<Message, String> {
        self.messages.recv_timeout(timeout).map_err(|error| match error {
            RecvTimeoutError::Timeout => format!("it hung: no answer in {} s", timeout.as_secs()),
            RecvTimeoutError::Disconnected => match self.child.wait() {
                Ok(status) => format!("it crashed with {status}"),
                Err(error) => error.to_string(),
            },
        })
    }

    /// The verdict, and the worker if it is fit for another case.
    fn check(mut self, case: &Case, timeout: Duration) -> (Verdict, Option<Self>) {
        let mut requests = self.child.stdin.as_ref().expect("it is piped");
        // If the worker is dead, `receive` says how it died.
        let _ = requests.write_all(format!("{}\n", case.id()).as_bytes());
        let mut has_run = false;
        loop {
            match self.receive(if has_run { Duration::MAX } else { timeout }) {
                Ok(Message::Done(verdict @ Verdict::Failed(_))) if !has_run => {
                    return (verdict, None);
                }
                Ok(Message::Done(verdict)) => return (verdict, Some(self)),
                Ok(_) => has_run = true,
                Err(error) => return (Verdict::failed(case, error), None),
            }
        }
    }

    /// Lets it close its device, which is when validation layers report leaks.
    fn finish(mut self) -> io::Result<()> {
        self.child.stdin = None;
        match self.receive(PATIENCE) {
            Err(_) if self.child.try_wait()?.is_some_and(|status| status.success()) => Ok(()),
            ending => Err(io::Error::other(format!(
                "a worker did not end well: {}",
                ending.err().unwrap_or_default()
            ))),
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // Either fails only if the worker is gone already.
        let _ = (self.child.kill(), self.child.wait());
    }
}

/// The cases that each job has left. Neighbours mostly need the same kernels, and a driver may take
/// far longer to compile one than to run it, so a job keeps to one run of cases.
struct Shares(Vec<Range<usize>>);

impl Shares {
    fn new(cases: usize, jobs: usize) -> Self {
        Self((0..jobs).map(|job| cases * job / jobs..cases * (job + 1) / jobs).collect())
    }

    /// The job's next case. One that has none left takes the later half of the longest share.
    fn next(&mut self, job: usize) -> Option<usize> {
        if self.0[job].is_empty() {
            let longest = self.0.iter_mut().max_by_key(|share| share.len())?;
            let middle = longest.start.midpoint(longest.end);
            self.0[job] = middle..std::mem::replace(&mut longest.end, middle);
        }
        self.0[job].next()
    }
}

/// Deals the cases out to `jobs` workers, and gives `report` each verdict as it comes, with the
/// time that it took. `command` makes a process that calls [`serve`]; a device has `timeout` for
/// each case.
pub fn run<'a>(
    cases: &'a [Case],
    jobs: usize,
    timeout: Duration,
    command: impl Fn() -> Command + Sync,
    mut report: impl FnMut(&'a Case, Verdict, Duration) -> io::Result<()>,
) -> io::Result<()> {
    let jobs = jobs.min(cases.len());
    let shares = Mutex::new(Shares::new(cases.len(), jobs));
    let next = |job| shares.lock().expect("a job does not panic").next(job).map(|at| &cases[at]);
    let (sender, verdicts) = mpsc::channel();
    let job = |index: usize, sender: mpsc::Sender<_>| {
        let mut idle = None;
        while let Some(case) = next(index) {
            let worker = idle.take().map_or_else(|| Worker::start(command()), Ok)?;
            let start = Instant::now();
            let verdict;
            (verdict, idle) = worker.check(case, timeout);
            if sender.send((case, verdict, start.elapsed())).is_err() {
                break;
            }
        }
        idle.map_or(Ok(()), Worker::finish)
    };
    let job = &job;
    thread::scope(|scope| {
        let senders = vec![sender; jobs].into_iter().enumerate();
        let jobs: Vec<_> =
            senders.map(|(index, sender)| scope.spawn(move || job(index, sender))).collect();
        verdicts.into_iter().try_for_each(|(case, verdict, time)| report(case, verdict, time))?;
        jobs.into_iter().try_for_each(|job| job.join().expect("a job does not panic"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_takes_neighbours_and_then_half_of_what_another_has_left() {
        let mut shares = Shares::new(8, 2);
        assert_eq!(shares.next(1), Some(4));
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| shares.next(0))), [0, 1, 2, 3, 6, 7, 5]);
        assert_eq!(shares.next(1), None);
    }
}
